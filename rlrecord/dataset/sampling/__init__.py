"""Shuffled batches for learners, within a budget of memory.

    sampler        checks the arguments, counts epochs, and nests each batch
    source         what is drawn from one scan, and which batcher suits a shard of it
    units          the steps, windows or trajectories to shuffle, their shards, and the groups in which they are loaded
    loader         reads and decodes the rows of such a group
    buffer         holds decoded steps, and the random order in which units are drawn
    preparing      the one pass that readies a larger shard for an exact shuffle
    compression    holds frames compressed, row by row
    buckets        scatters units to random buckets of a scratch file, and reads those back
    batcher        fills the buffer and draws batches from it
    prefetch       runs the loader and the batcher ahead, on threads
    torch_dataset  gives the batches to torch's `DataLoader`

For `n_step` and `frame_stack`:

    transitions        checks those arguments, and that the data says enough to follow them
    neighbours         finds the steps before and after a chunk's, and gets them from other chunks
    transition_loader  a loader whose rows are made of those
    frames             holds each frame once, so that a stack is only gathered for its batch

For several datasets:

    mix            `Mix` and its weights
    mix_sampler    takes each dataset's share of a batch from a batcher of its own
    shares         how many units that share is

The order of batches for a seed follows from the calls to the random generator, from the groups or buckets and from
the buffer's capacity. A change to any of those changes the results of users' seeded runs.
"""

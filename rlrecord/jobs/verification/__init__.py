"""`verify`: checking that nothing in a dataset is damaged, lost or doubled."""

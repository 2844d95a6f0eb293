import numpy as np
import pytest
from gymnasium import spaces

from rlrecord.spaces.documents import space_to_json
from rlrecord.viewer.images import _palette, image_form
from tests.support.viewing import episode_steps, viewer_of

#: Three steps of four colour frames of 40 by 36.
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 4, 40, 36, 3), np.uint8)
COLOUR, GREY = PIXELS[:, :1], PIXELS[..., 0]
#: By name, observations and the frames that each holds.
LAYOUTS = {
    "HW": (GREY[:, 0], GREY[:, :1]),
    "HW1": (GREY[:, 0, ..., None], GREY[:, :1]),
    "1HW": (GREY[:, :1], GREY[:, :1]),
    "HWC": (COLOUR[:, 0], COLOUR),
    "CHW": (COLOUR[:, 0].transpose(0, 3, 1, 2), COLOUR),
    "SHW": (GREY, GREY),
    "HWS": (GREY.transpose(0, 2, 3, 1), GREY),
    "SHW1": (GREY[..., None], GREY),
    "SHWC": (PIXELS, PIXELS),
    "SCHW": (PIXELS.transpose(0, 1, 4, 2, 3), PIXELS),
    "3CHW": (PIXELS[:, :3].transpose(0, 1, 4, 2, 3), PIXELS[:, :3]),
    "HWCS": (PIXELS.transpose(0, 2, 3, 4, 1), PIXELS),
    "(SC)HW": (PIXELS.transpose(0, 1, 4, 2, 3).reshape(3, 12, 40, 36), PIXELS),
    "HW(SC)": (PIXELS.transpose(0, 2, 3, 1, 4).reshape(3, 40, 36, 12), PIXELS),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_frame_of_any_layout_is_drawn_without_loss(layout):
    obs, frames = LAYOUTS[layout]
    form = image_form(obs, None, True)
    assert (form.height, form.width, len(form.layers)) == (40, 36, frames.shape[1])
    assert np.array_equal(form.pixels(obs[1]), np.hstack(frames[1]))
    assert bool(form.notes) == (obs[0].size > 40 * 36)


@pytest.mark.parametrize("is_stated", [False, True])
@pytest.mark.parametrize(
    ("bounds", "scaled"),
    [((0, 1), GREY / 255), ((-1, 1), GREY / 127.5 - 1), ((-1, 1), GREY / 128 - 1), ((0, 255), GREY * 1.0)],
)
def test_scaled_bytes_come_back(bounds, scaled, is_stated):
    form = image_form(scaled.astype(np.float32), bounds if is_stated else None, True)
    assert np.array_equal(form.pixels(scaled[0].astype(np.float32)), np.hstack(GREY[0]))
    assert ("assumed" in form.notes[0]) != is_stated and "rounded" not in form.notes[0]


def test_other_values_say_how_they_are_scaled():
    depth = np.linspace(-3, 700, 1600).reshape(1, 40, 40)
    form = image_form(depth, None, False)
    assert form.notes == [
        "Black is -3 and white is 700, which is assumed, going by 1 of the steps. Values are rounded to 256 shades."
    ]
    assert form.pixels(depth[0] * 2)[[0, -1], [0, -1]].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("shape", "dtype", "values", "layers"),
    [
        ((3, 3), np.float32, [-1, 0, 1], 1),
        ((3, 3, 2), np.int8, [0, 1], 2),
        ((2, 3, 3), np.int8, [0, 1], 2),
        ((6, 7, 2), np.int8, [0, 1], 2),
        ((7, 7, 3), np.uint8, range(11), 3),
        ((8, 8, 111), bool, [0, 1], 111),
        ((40, 40), np.uint8, range(4), 1),
        ((40, 40), np.uint8, range(2), 1),
    ],
)
def test_a_grids_cells_can_be_read_back_by_its_legend(shape, dtype, values, layers):
    cells = np.random.default_rng(0).choice(values, (20, *shape)).astype(dtype)
    form = image_form(cells, {(7, 7, 3): (0, 255), (40, 40): (0, max(values))}.get(shape), True)
    value_of = {colour: int(text) for text, colour in form.legend}
    drawn = [[value_of[f"#{pixel.tobytes().hex()}"] for pixel in row] for row in form.pixels(cells[0])]
    planes = cells[0] if shape == (2, 3, 3) else np.atleast_3d(cells[0]).transpose(2, 0, 1)
    assert len(form.layers) == layers and np.array_equal(drawn, np.hstack(planes))
    assert len(np.unique(_palette(), axis=0)) == len(_palette())


def test_features_are_no_image_and_a_dark_frame_is_no_grid():
    random = np.random.default_rng(0)
    assert all(image_form(random.normal(size=(5, *shape)), None, True) is None for shape in [(4, 4), (17,), (4, 376)])
    for bounds, frames in ((None, np.zeros((2, 84, 84, 3))), ((0, 255), random.integers(0, 9, (2, 84, 84, 3)))):
        assert image_form(frames.astype(np.uint8), bounds, True).legend is None


@pytest.mark.parametrize("is_flattened", [False, True])
def test_images_inside_a_dict_are_served_to_the_last_observation(tmp_path, is_flattened):
    space = spaces.Dict(camera=spaces.Box(0, 255, (40, 36, 3), np.uint8), speed=spaces.Box(0, 9, (1,)))
    camera, speed = COLOUR[:, 0], np.float32([[1], [2], [3]])

    def observations(steps):
        nested = {"camera": camera[steps], "speed": speed[steps]}
        return np.hstack([rows.reshape(2, -1) for rows in nested.values()]) if is_flattened else nested

    policy = {"observation_space": space_to_json(space), "transforms": {"flattened_observations": is_flattened}}
    viewer = viewer_of(
        tmp_path, episode_steps(2, obs=observations([0, 1]), new_obs=observations([1, 2])), policy=policy
    )
    (image,), (component,) = viewer.lane["images"], viewer.lane["components"]
    assert (image["name"], image["has_last"], component["name"]) == ("obs.camera", True, "obs.speed[0]")
    urls = [url for url in viewer.routes.urls_of(viewer.table["episode"][0]) if url.endswith(".png")]
    assert np.array_equal(list(map(viewer.get, urls)), camera)
    assert viewer.of_episode("/0/steps/0")["last"] == [3]


def test_a_stack_of_features_that_passes_for_an_image_keeps_its_numbers(tmp_path):
    lane = viewer_of(tmp_path, episode_steps(2, obs=np.random.default_rng(0).normal(size=(2, 16, 20)))).lane
    assert len(lane["images"]) == 1 and len(lane["components"]) == 320

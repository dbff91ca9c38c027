"""What `Predictor` takes, and which files `predict` reads and replaces."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import recipe_of
from PIL import ExifTags, Image
from torchvision.transforms.v2.functional import pil_to_tensor

from repro import api
from repro.backend.card import ModelCard
from repro.backend.checkpoint import State, save_model
from repro.backend.weights import starting_weights
from repro.harness.given_images import as_pixels
from repro.model.detector import Detector

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    card = ModelCard(recipe=recipe_of("joint"), classes=["cat", "dog"], class_ids=["1", "2"])
    shapes = {name: tensor.shape for name, tensor in Detector(card.recipe, 2).state_dict().items()}
    file = tmp_path_factory.mktemp("model") / "weights.safetensors"
    save_model(file, card, State(starting_weights(shapes, 0, None), {}, 0))
    return file


def save_image(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(PIXELS).save(file)
    return file


def files_named(results):
    return {result["file_name"] for result in results}


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS // 20], ids=["bright", "dark"])
def test_every_form_of_an_image_gives_the_same_pixels(pixels, tmp_path):
    image = Image.fromarray(pixels)
    image.save(tmp_path / "a.png")
    tensor = pil_to_tensor(image)
    forms = [
        *(tmp_path / "a.png", str(tmp_path / "a.png"), image, image.convert("RGBA")),
        *(pixels, pixels / 255, pixels.astype(int), pixels.astype(np.float32)),
        *(np.asarray(image.convert("RGBA")), pixels[..., ::-1].copy()[..., ::-1]),
        *(tensor, tensor.permute(1, 2, 0), tensor.numpy(), (tensor / 255).requires_grad_()),
        *((tensor / 255).half(), tensor.bfloat16()),
    ]
    for form in forms:
        np.testing.assert_array_equal(as_pixels(form), pixels, strict=True)


def test_grey_deep_and_turned_images_are_read_as_their_files_are(tmp_path):
    grey = PIXELS[..., 0]
    for name, values in {"8.png": grey, "16.png": grey.astype(np.uint16) * 257}.items():
        Image.fromarray(values).save(tmp_path / name)
        for form in (tmp_path / name, Image.open(tmp_path / name), values, values[None]):
            np.testing.assert_array_equal(as_pixels(form), np.dstack([grey] * 3))

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(PIXELS).save(tmp_path / "turned.png", exif=exif)
    for form in (tmp_path / "turned.png", Image.open(tmp_path / "turned.png")):
        np.testing.assert_array_equal(as_pixels(form), np.rot90(PIXELS, -1))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ((PIXELS - 120.0) / 58, "not normalised"),
        (PIXELS / 250, "black and white"),
        (PIXELS.astype(int) * 4, "black and white"),
        (np.full((8, 8), np.nan), "black and white"),
        (PIXELS > 0, "cannot be bool"),
        (torch.zeros(3, 9, 4), "which axis"),
        (torch.zeros(9, 9, 9), "which axis"),
        (torch.zeros(2, 3, 9, 9), r"list\(batch\)"),
        (np.zeros((0, 9, 3)), "has shape"),
        ("gone.png", "Cannot read gone.png"),
        (None, "not NoneType"),
    ],
)
def test_ambiguous_images_are_refused(image, message):
    with pytest.raises(api.ReproError, match=message):
        as_pixels(image)


def test_a_list_gives_a_list(weights, tmp_path):
    predictor = api.Predictor(weights)
    expected = predictor(PIXELS)
    found = predictor([save_image(tmp_path / "a.png"), PIXELS[:20], Image.fromarray(PIXELS)])
    assert len(expected.boxes) > 0
    np.testing.assert_equal([found[0], found[2]], [expected, expected])
    assert found[1].boxes[:, 3].max() <= 20.01
    assert predictor([]) == []


@pytest.mark.parametrize(
    "content", ["notes", '{"a": 1}', '[{"image_id":1,"category_id":1,"bbox":[0,0,1,1],"score":1}]']
)
def test_results_that_predict_did_not_write_are_kept(content, weights, command, tmp_path):
    save_image(tmp_path / "a.png")
    (tmp_path / "results.json").write_text(content)
    result = command("predict", weights, "a.png --out .")
    assert result.status == 2
    assert "did not write" in result.err
    assert (tmp_path / "results.json").read_text() == content
    assert not (tmp_path / "pictures").exists()


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("photos --out photos", {"a.jfif", "pictures/b.png"}),
        ("photos/pictures --out photos", {"b.png"}),
        ("photos --out photos/found", {"a.jfif", "pictures/b.png"}),
    ],
)
def test_the_users_pictures_are_read_and_ours_are_not(arguments, names, weights, command, tmp_path):
    save_image(tmp_path / "photos/a.jfif")
    save_image(tmp_path / "photos/pictures/b.png")
    assert command("predict", weights, "photos --out photos/earlier").status == 0
    for _ in range(2):
        assert files_named(command("predict --json", weights, arguments).json) == names


def test_a_users_image_is_never_replaced_by_a_picture(weights, command, tmp_path):
    save_image(tmp_path / "photos/a.png")
    in_the_way = save_image(tmp_path / "photos/pictures/a.png.jpg")
    content = in_the_way.read_bytes()
    predict = "predict --json", weights, "photos --out photos"

    assert files_named(command(*predict, "--no-pictures").json) == {"a.png", "pictures/a.png.jpg"}
    assert "a.png.jpg" in command(*predict).err
    assert in_the_way.read_bytes() == content


def test_a_folder_that_0_2_2_wrote_is_written_again(weights, command, tmp_path):
    save_image(tmp_path / "photos/a.png")
    predict = "predict --json", weights, "photos --out photos"
    results = command(*predict).json
    (tmp_path / "photos/results.json").write_text(json.dumps(results))
    shutil.copy(save_image(tmp_path / "unmarked.jpg"), tmp_path / "photos/pictures/a.png.jpg")
    assert command(*predict).json == results

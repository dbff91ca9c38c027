"""Images as cameras and scanners write them."""

import cv2
import numpy as np
import pytest
from data_files import annotation_file, opened
from helpers import write_dataset, write_split
from PIL import Image

from repro.data.images import read_image
from repro.data.inspection import inspect_images
from repro.errors import InputError
from repro.harness.parity import check_parity
from repro.settings.request import Request

RAMP = np.linspace(0, 1, 60 * 80).reshape(60, 80)


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path / "data")


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("CMYK", "JPEG")]
)
def test_any_colour_mode_gives_rgb(mode, kind, tmp_path):
    picture = Image.new("RGB", (8, 6), (204, 102, 51)).convert(mode)
    picture.save(tmp_path / "é.jpg", kind)
    np.testing.assert_allclose(
        read_image(str(tmp_path / "é.jpg")), np.array(picture.convert("RGB")), atol=3
    )


def test_a_truncated_image_is_named_and_never_read_in_part(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.jpg")
    whole = (tmp_path / "cut.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match=r"cut\.jpg is damaged"):
        read_image(str(tmp_path / "cut.jpg"))


def marked(size=(40, 20)):
    """Red in the top left corner."""
    picture = Image.new("RGB", size, "blue")
    picture.paste("red", (0, 0, size[0] // 2, size[1] // 2))
    return picture


def save_turned(path, orientation, kind="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    marked().save(path, kind, exif=exif)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "size", "red_corner", "note"),
    [
        (6, (40, 20), (0, -1), ""),
        (6, (20, 40), (0, 0), "left unturned"),
        (3, (20, 40), (-1, -1), "cannot confirm"),
    ],
)
def test_the_annotated_size_decides_about_exif_rotation(
    kind, orientation, size, red_corner, note, root
):
    write_split(root, [(*size, [(1, 1, 9, 9, 1), (5, 5, 9, 9, 2)])])
    save_turned(root / "train2017/1.png", orientation, kind)
    dataset = opened(root)
    pixels = read_image(dataset.train.files[0], size)
    assert (pixels.shape[:2], pixels[red_corner][0] > 200) == (size, True)
    assert len(dataset.notes) == (1 if note else 0)
    assert note in "".join(dataset.notes)


@pytest.mark.parametrize("colours", [(1,), (0, 0.5, 1)])
@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        *((".png", np.uint16, 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        (".tif", np.uint8, 255),
        (".tif", np.uint16, 4095),
        (".tif", np.float32, 1),
        (".tif", np.float32, 255),
        (".tif", np.float32, 1e6),
        (".tif", np.float64, 1e-3),
    ],
)
def test_any_depth_gives_the_same_picture(suffix, dtype, white, colours, root):
    picture = RAMP[..., None] * colours
    _, content = cv2.imencode(suffix, (picture[..., ::-1] * white).astype(dtype))
    (root / "train2017/1.png").write_bytes(content.tobytes())
    pixels = read_image(opened(root).train.files[0])
    np.testing.assert_allclose(pixels, np.broadcast_to(255 * picture, (60, 80, 3)), atol=1.01)


def test_negative_values_are_stretched_and_holes_are_black(tmp_path):
    heights = (2000 * RAMP - 1000).astype(np.float32)
    heights[30, 40] = np.nan
    Image.fromarray(heights).save(tmp_path / "a.tif")
    expected = np.where(np.isnan(heights), 0, 255 * RAMP)
    np.testing.assert_allclose(read_image(str(tmp_path / "a.tif"))[..., 0], expected, atol=1)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_header_is_read_as_pillow_reads_it(mode, progressive, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    extras = {"exif": exif, "comment": "a note", "icc_profile": bytes(70_000), "xmp": b"<x/>"}
    marked().convert(mode).save(tmp_path / "a.jfif", "JPEG", progressive=progressive, **extras)
    facts = inspect_images(np.array([str(tmp_path / "a.jfif")]))
    assert [column.tolist() for column in facts] == [[""], [[20, 40]], [8], [mode]]


def test_both_implementations_see_the_same_pixels_of_odd_files(root, launched):
    write_split(root, [(20, 40, [(1, 1, 19, 9)])] * 8)
    files = sorted((root / "train2017").iterdir())
    marked().convert("RGBA").save(files[0], "PNG")
    marked().convert("P").save(files[1], "PNG")
    marked().convert("CMYK").save(files[2], "JPEG")
    ramp = np.arange(800).reshape(20, 40)
    Image.fromarray((ramp / 800).astype(np.float32)).save(files[3], "TIFF")
    Image.fromarray((ramp * 5).astype(np.uint16)).save(files[4])
    save_turned(files[5], 6)
    save_turned(files[6], 3)
    marked((80, 40)).convert("L").save(files[7], "JPEG")
    with pytest.raises(InputError, match="is 80x40, but annotated as 40x20"):
        opened(root)
    request = Request(data=root, profile="smoke", overrides=["train.batch=8"], rescale=True)
    [result] = check_parity(request, ["1c"])
    assert result.first_failure is None


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_truncated_image_is_refused_before_training(kind, root):
    Image.effect_noise((80, 60), 50).save(file := root / "train2017/1.png", kind)
    whole = file.read_bytes()
    file.write_bytes(whole + bytes(5000))  # as some cameras pad
    opened(root)
    file.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match=r"1\.png: is damaged or cut short"):
        opened(root)


def test_limits_are_refused_quickly(root):
    Image.new("1", (13_000, 13_000)).save(root / "train2017/1.png")
    with pytest.raises(InputError, match="150,000,000 pixels"):
        opened(root)
    with annotation_file(root, "val").open("r+b") as file:
        file.truncate(3 << 30)
    with pytest.raises(InputError, match="limit of 2048 MiB"):
        opened(root)

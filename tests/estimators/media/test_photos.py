"""Photos, as cameras and editors save them."""

import numpy as np
import pytest
import torch
from media_cases import image_encoder, samples, untaught
from PIL import Image

from fastcl.data import DataError
from fastcl.data.media.photos import check_photo, read_photo

ROWS, COLUMNS = np.indices((24, 40))
RGB = np.dstack([10 * ROWS, 6 * COLUMNS, 200 - 4 * ROWS]).astype(np.uint8)
GREY = RGB[..., 1]


def assert_shows(photo, expected, tolerance=0):
    shown = np.asarray(read_photo(photo, "it"), int)
    assert shown.shape == (*expected.shape[:2], 3)
    assert np.abs(shown - np.atleast_3d(expected)).mean() <= tolerance


@pytest.mark.parametrize("suffix", ["JPG", "png", "webp", "bmp", "gif", "tiff", "avif"])
def test_each_format_opens(suffix):
    Image.fromarray(RGB).save(f"a.{suffix}")
    assert_shows(f"a.{suffix}", RGB, 4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_turned_camera_gives_an_upright_photo(orientation, turns, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(RGB, turns)).save(f"a.{suffix}", exif=exif)
    assert_shows(f"a.{suffix}", RGB, 4)
    with Image.open(f"a.{suffix}") as opened:
        assert_shows(opened, RGB, 4)


def test_what_is_transparent_is_white():
    alpha = np.where(ROWS < 12, 255, 0).astype(np.uint8)
    for pixels in RGB, GREY:
        Image.fromarray(np.dstack([pixels, alpha])).save("a.png")
        assert_shows("a.png", np.where(np.atleast_3d(alpha), np.atleast_3d(pixels), 255))
    Image.fromarray(GREY).convert("P").save("a.gif", transparency=0)
    assert_shows("a.gif", np.where(GREY, GREY, 255))


def test_grey_cmyk_and_sixteen_bits_keep_their_shades():
    Image.fromarray(RGB).convert("CMYK").save("cmyk.jpg", quality=95)
    assert_shows("cmyk.jpg", RGB, 2)
    for name, dtype in ("a.png", "<u2"), ("a.tiff", "<u2"), ("b.tiff", ">u2"):
        Image.fromarray((257 * GREY.astype(int)).astype(dtype)).save(name)
        assert_shows(name, GREY)


def test_each_kind_of_array_has_its_own_white():
    for pixels in RGB / 255, 257 * RGB.astype(np.uint16), RGB.astype(int), RGB.transpose(2, 0, 1):
        assert_shows(pixels, RGB)
    assert_shows(GREY[..., None], GREY)


@pytest.mark.parametrize(
    ("photo", "cause"),
    [
        (RGB.astype(float), "must lie from 0 to 1"),
        (RGB / 255 - 0.5, "must lie from 0 to 1"),
        (np.full((4, 4), np.nan), "must lie from 0 to 1"),
        (np.zeros((5, 5, 5), np.uint8), "1, 3 or 4 channels"),
        (None, "must be a path"),
        ("absent.png", "absent.png: no such file"),
    ],
)
def test_what_is_no_photo_is_refused(photo, cause):
    with pytest.raises(DataError, match=cause):
        check_photo(photo, "it")


def test_too_many_pixels_are_refused_by_the_header():
    Image.new("1", (12_000, 10_001)).save("huge.png")
    with pytest.raises(DataError, match=r"huge\.png: must have from 1 to 120,000,000 pixels"):
        check_photo("huge.png", "it")


def test_paths_images_and_arrays_get_one_answer(encoders):
    classifier = untaught("images", encoders).fit(*samples("images"))
    Image.fromarray(RGB).save("a.png")
    tensor = torch.tensor(RGB).permute(2, 0, 1)[None] / 255
    for X in "a.png", [Image.fromarray(RGB)], RGB[None], tensor:
        np.testing.assert_array_equal(classifier.predict_proba(X), classifier.predict_proba([RGB]))
    with pytest.raises(ValueError, match="put it in a list"):
        classifier.predict(RGB)


@pytest.mark.parametrize("kind", ["ViT", "ResNet"])
def test_the_embedding_is_the_librarys_own_for_a_photo_of_its_size(kind, tmp_path):
    import transformers

    folder, pixels = image_encoder(tmp_path), RGB[:16, :16]
    if kind == "ResNet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        transformers.ResNetModel(config).save_pretrained(folder)
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(pixels, return_tensors="pt")
    outputs = transformers.AutoModel.from_pretrained(folder)(**inputs)
    expected = (
        outputs.last_hidden_state[:, 0] if kind == "ViT" else outputs.pooler_output.flatten(1)
    )
    ours = untaught("images", {"images": folder})._read([pixels], None).in_memory().frames
    np.testing.assert_allclose(ours, expected.detach(), atol=1e-4)

import itertools
import pickle

import cv2
import numpy as np
import PIL.Image
import pytest
import skimage.data
import torch
from torch.utils.data import DataLoader

import padcollate as pc
from tests.photographs import OrbPairs, photograph

ORB = pc.vision.OrbFeatures(n_features=200)


@pytest.fixture(scope="module")
def pairs():
    dataset = OrbPairs()
    return [dataset[index] for index in range(len(dataset))]


def test_features_are_opencvs_strongest_first():
    image = photograph("camera")
    points, descriptors = cv2.ORB_create(nfeatures=200).detectAndCompute(image, None)
    strength = {(p.pt, d.tobytes()): p.response for p, d in zip(points, descriptors)}
    found = pickle.loads(pickle.dumps(ORB))(image)
    responses = [
        strength[tuple(place.tolist()), row.numpy().tobytes()]
        for place, row in zip(found["keypoints"], found["descriptors"])
    ]
    assert responses == sorted(strength.values(), reverse=True)[:200]


def test_colour_in_any_layout_gives_the_features_of_its_grey():
    image = photograph("astronaut")
    wanted = ORB(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
    opaque = np.dstack([image, np.full(image.shape[:2], 255, np.uint8)])
    for given in (image, opaque, image / 255, torch.tensor(image).permute(2, 0, 1)):
        torch.testing.assert_close(ORB(given), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_any_depth_in_uint16_gives_the_features_of_its_eight_bits(bits):
    image = photograph("camera")
    deep = image.astype(np.uint16) << (bits - 8)
    torch.testing.assert_close(ORB(deep), ORB(image), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["YCbCr", "HSV", "CMYK", "P", "LA"])
def test_a_pillow_image_is_converted_from_its_own_colour_space(mode):
    image = PIL.Image.fromarray(photograph("astronaut")).convert(mode)
    torch.testing.assert_close(ORB(image), ORB(np.array(image.convert("RGB"))), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(200, 200), (1, 1), (0, 0, 3)])
def test_an_image_without_keypoints_gives_empty_arrays(shape):
    found = ORB(np.zeros(shape, np.uint8))
    assert (found["descriptors"].shape, found["descriptors"].dtype) == ((0, 32), torch.uint8)
    assert (found["keypoints"].shape, found["keypoints"].dtype) == ((0, 2), torch.float32)


@pytest.mark.parametrize(
    ("image", "words"),
    [(None, "imread"), (np.zeros((9, 9, 9)), "channels"), (np.full((99, 99), 200.0), "scale")],
)
def test_what_is_no_image_is_refused(image, words):
    with pytest.raises(ValueError, match=words):
        ORB(image)


@pytest.mark.parametrize("rule", [pc.Pad(dim=0), pc.Ragged(), pc.Pad(dim=0, size=500)], ids=repr)
def test_an_epoch_of_photograph_pairs_equals_the_unbatched_data(rule, pairs):
    seen = 0
    for batch in DataLoader(OrbPairs(), 4, num_workers=2, collate_fn=rule):
        for position, label in enumerate(batch[2]):
            *images, wanted = pairs[seen]
            for side, image in enumerate(images):
                for key, values in image.items():
                    assert torch.equal(batch[side][key].unbind()[position], values)
            assert label == wanted
            seen += 1
    assert seen == len(pairs)
    assert len(pairs[len(pairs) - 1][0]["descriptors"]) == 0


@pytest.mark.parametrize("rule", [pc.Pad(dim=0), pc.Ragged()], ids=repr)
def test_an_epoch_of_pooled_pairs_equals_pooling_each_image(rule, pairs):
    batches = list(DataLoader(pairs, 4, collate_fn=rule))
    for side, key in itertools.product((0, 1), ("descriptors", "keypoints")):
        alone = [pairs[index][side][key].numpy() for index in range(len(pairs))]
        for how in ("mean", "sum", "max"):
            got = torch.cat([batch[side][key].pool(how) for batch in batches])
            wanted = [getattr(np, how)(a.astype(float), 0) if len(a) else a.sum(0) for a in alone]
            np.testing.assert_allclose(got, wanted, rtol=1e-6)


@pytest.mark.parametrize(("scale", "levels", "threshold"), [(1.2, 8, 20), (1.5, 3, 5), (2, 1, 60)])
def test_options_and_details_are_opencvs(scale, levels, threshold):
    image = photograph("coins")
    detector = cv2.ORB_create(9000, scale, levels, fastThreshold=threshold)
    wanted = [
        [*point.pt, point.angle, point.size, point.response, *row.tolist()]
        for point, row in zip(*detector.detectAndCompute(image, None))
    ]
    found = pc.vision.OrbFeatures(
        9000, details=True, scale_factor=scale, n_levels=levels, fast_threshold=threshold
    )(image)
    names = ("keypoints", "angles", "sizes", "responses", "descriptors")
    assert sorted(torch.column_stack([found[name] for name in names]).tolist()) == sorted(wanted)


def test_a_pyramid_may_be_deeper_than_the_image_allows():
    assert len(pc.vision.OrbFeatures(scale_factor=3, n_levels=20)(photograph("coins"))["keypoints"])


def test_details_of_a_blank_image_are_empty():
    found = pc.vision.OrbFeatures(details=True)(photograph("blank"))
    assert (found["angles"].shape, found["angles"].dtype) == ((0,), torch.float32)


@pytest.mark.parametrize("option", [{"scale_factor": 1}, {"n_levels": 0}, {"fast_threshold": 256}])
def test_an_impossible_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        pc.vision.OrbFeatures(**option)


def test_a_hot_pixel_does_not_darken_a_deep_image():
    image = skimage.data.camera().astype(np.uint16) << 4
    clean = pc.vision.OrbFeatures()(image)["keypoints"]
    image[0, 0] = 65_535
    assert len(clean) == 500
    assert torch.equal(pc.vision.OrbFeatures()(image)["keypoints"], clean)

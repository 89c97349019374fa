import json
import random
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import nibabel as nib
import numpy as np
import published_layouts as layouts
import pytest
import SimpleITK as sitk
from dicom_files import make_slices, save
from PIL import Image
from published_layouts import LAYOUTS, in_phantom_order, phantom, write_nifti

from sgunet_plugin.cli import main
from sgunet_plugin.datasets.importers import alignment, chaos, ircadb, lits, nih_pancreas
from sgunet_plugin.datasets.importers.splits import split_patients
from sgunet_plugin.datasets.raw import read_dataset
from sgunet_plugin.datasets.selection import select
from sgunet_plugin.datasets.survey import read_case, survey
from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.io import read_mask, read_volume
from sgunet_plugin.imaging.volume import REVERSE_AXES, Grid


@pytest.fixture
def source(tmp_path):
    return tmp_path / "download é"


@pytest.fixture
def run(source, tmp_path, capfd):
    """Import `source`, and return the dataset and the notes."""

    def run(layout, *options, name="dataset", source=source):
        main(["import", layout, str(source), str(tmp_path / name), *options])
        return tmp_path / name, capfd.readouterr().err

    return run


@pytest.fixture
def refusal(run, tmp_path):
    def refusal(*arguments):
        before = set(tmp_path.iterdir())
        with pytest.raises(SystemExit, match="^error: ") as caught:
            run(*arguments)
        assert set(tmp_path.iterdir()) == before
        return caught.value.code

    return refusal


def check_case(dataset, layout, number):
    _, name, expected = LAYOUTS[layout]
    (image,) = dataset.glob(f"images*/{name.format(number)}_0000.nii.gz")
    mask = dataset / image.parent.name.replace("images", "labels") / f"{name.format(number)}.nii.gz"
    np.testing.assert_array_equal(in_phantom_order(image), phantom(number)[0].voxels)
    np.testing.assert_array_equal(in_phantom_order(mask), expected(number))


def names(folder):
    return sorted(path.name.removesuffix(".nii.gz") for path in folder.glob("*"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_voxel_keeps_its_place_in_the_patient_and_the_bundle_accepts_it(layout, source, run):
    LAYOUTS[layout][0](source, [1, 2, 10])
    (source / ".DS_Store").write_bytes(b"junk")
    dataset, notes = run(layout, "--test-cases", "1", "--threads", "2")
    for number in (1, 2, 10):
        check_case(dataset, layout, number)
    selection = select([dataset])
    assert len(survey(selection).train) == len(selection.validation) == len(names(dataset / "labelsTs")) == 1
    assert selection.modality == ("MR" if layout.startswith("chaos-t") else "CT")
    assert selection.licence.startswith("CC") and not notes


@pytest.mark.parametrize(
    ("find", "files", "numbers", "expected"),
    [
        (lambda root: chaos.find(root, "CT"), ["CT/{}/DICOM_anon/a", "CT/{}/Ground/a.png"], range(20), (12, 4, 4)),
        (lits.find, ["volume-{}.nii", "segmentation-{}.nii"], range(131), (88, 13, 30)),
        (nih_pancreas.find, ["PANCREAS_{:04d}/a", "label{:04d}.nii.gz"], range(1, 83), (48, 16, 16)),
        (ircadb.find, ["3Dircadb1.{}/a"], range(1, 21), (12, 3, 5)),
    ],
)
def test_whole_datasets_split_as_documented(find, files, numbers, expected, source):
    for path in (source / file.format(number) for file in files for number in numbers):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    found = find(source)
    training, folds = split_patients(found, None)
    held_out = found.cases.keys() - training
    assert (len(folds[0].train), len(folds[0].val), len(held_out)) == expected
    assert sorted(name for fold in folds for name in fold.val) == training
    assert all(sorted(fold.train + fold.val) == training for fold in folds)
    assert split_patients(replace(found, patients=found.patients[::-1]), None) == (training, folds)
    assert len(split_patients(found, 0)[0]) == sum(expected)
    # The same five people, in 3Dircadb and in LiTS.
    shared = {f"ircadb_{n}" for n in range(16, 21)} | {f"lits_0{n}" for n in range(43, 48)}
    assert shared & found.cases.keys() <= held_out


def test_a_chaos_patient_is_on_one_side_in_both_sequences_even_if_one_lacks_patients(source, run):
    layouts.chaos_mr(source, range(1, 7), "T1DUAL")
    layouts.chaos_mr(source, [2, 3, 5, 6])
    t1, t2 = (read_dataset(run(layout, name=layout)[0]) for layout in ("chaos-t1", "chaos-t2"))
    in_t2 = {"chaos_02", "chaos_03", "chaos_05", "chaos_06"}
    assert len(t1.cases) == 5 and t1.cases.keys() & in_t2 == t2.cases.keys()
    assert [{*split.val} & in_t2 for split in t1.splits] == [{*split.val} for split in t2.splits]


def test_chaos_from_its_zip_with_its_test_set(source, run, tmp_path):
    layouts.chaos_ct(source, [1])
    layouts.chaos_ct(source, [3], "Test_Sets")
    dataset, _ = run("chaos-ct", source=shutil.make_archive(tmp_path / "CHAOS", "zip", source))
    check_case(dataset, "chaos-ct", 1)
    assert names(dataset / "imagesTs") == ["chaos_ct_03_0000"] and not (dataset / "labelsTs").exists()
    assert len(select([dataset], "all").train) == 1


def test_chaos_masks_in_the_opposite_order_are_turned(source, run):
    layouts.chaos_ct(source, [1])
    layouts.write_pngs(source / "Train_Sets/CT/1/Ground", phantom(1)[1] == 1, "liver_GT_{:03d}.png".format)
    dataset, notes = run("chaos-ct")
    check_case(dataset, "chaos-ct", 1)
    assert "reversed the mask's slices, " in notes and "chaos_ct_01" in notes


def test_uneven_slices_are_evened_out_with_their_masks(source, run):
    layouts.chaos_mr(source, [1])
    scan, organs, _ = phantom(1)
    uneven = Grid(scan.grid.shape, scan.grid.affine @ np.diag([0.6, 1, 1, 1]), np.array([0, 1, 2, 3, 4, 6]) * 5 / 6)
    save(make_slices(replace(scan, grid=uneven), Modality="MR"), source / "new", "IMG-{}.dcm")
    shutil.rmtree(folder := source / "Train_Sets/MR/1/T2SPIR/DICOM_anon")
    (source / "new").rename(folder)
    dataset, notes = run("chaos-t2")
    image, mask = (
        read_volume(dataset / "imagesTr/chaos_01_0000.nii.gz"),
        read_mask(dataset / "labelsTr/chaos_01.nii.gz"),
    )
    assert image.grid.matches(mask.grid) and image.grid.spacing[0] == pytest.approx(10) and "even out" in notes
    np.testing.assert_array_equal(image.voxels[[0, 1, 2, 3, 4, 6]], scan.voxels)
    np.testing.assert_array_equal(mask.voxels[[0, 1, 2, 3, 4, 6]], organs)


@pytest.mark.parametrize("affine", [np.eye(4), None])
@pytest.mark.parametrize("axes", [(), (0,), (1, 2)])
def test_lits_masks_with_a_false_header_or_none(affine, axes, source, run):
    layouts.lits(source, [48])
    write_nifti(source / "Training Batch 2/segmentation-48.nii", np.flip(phantom(48)[2], axes), affine)
    dataset, notes = run("lits")
    check_case(dataset, "lits", 48)
    assert "headers differ: lits_048" in notes and ("reversed" in notes) == bool(axes)


def test_only_the_lits_cases_known_to_be_mirrored_are_corrected(source, run):
    layouts.lits(source, [29])
    for number in (27, 28):
        write_nifti(source / f"volume-{number}.nii", phantom(number)[0].voxels[..., ::-1])
        write_nifti(source / f"segmentation-{number}.nii", phantom(number)[2][..., ::-1])
    write_nifti(source / "segmentation-60.nii", phantom(1)[2])
    write_nifti(source / "test-volume-28.nii", phantom(1)[0].voxels)
    dataset, notes = run("lits", "--test-cases", "0")
    check_case(dataset, "lits", 28)
    check_case(dataset, "lits", 29)
    assert notes.endswith("on the left: lits_028\nnote: left out, having a mask but no scan: lits_060\n")
    assert names(dataset / "imagesTs") == ["lits_test_028_0000"]


def test_a_liver_alone_has_no_holes(source, run):
    layouts.lits(source, [1])
    (case,) = select([run("lits")[0]], "all", {"liver": ["liver"]}).train
    assert np.count_nonzero(read_case(case)[1].voxels) == np.count_nonzero(phantom(1)[2])


@pytest.mark.parametrize(
    ("layout", "files"),
    [
        ("lits", ("Training Batch 2/volume-{}.nii", "Training Batch 2/segmentation-{}.nii")),
        ("msd", ("imagesTr/liver_{}.nii.gz", "labelsTr/liver_{}.nii.gz")),
    ],
)
def test_3dircadbs_patients_get_their_own_spacing_back(layout, files, source, run):
    LAYOUTS[layout][0](source, [44, 45, 48])
    for number in (44, 45, 48):  # only 45 has 74 slices in 3Dircadb
        for file, voxels in zip(files, (phantom(1)[0].voxels, phantom(1)[2]), strict=True):
            write_nifti(source / file.format(number), voxels.repeat(13, 0)[:74], np.diag([-1, -1, 1, 1]))
    dataset, notes = run(layout, "--test-cases", "0")
    spacings = [nib.load(file).header.get_zooms() for file in sorted(dataset.glob("*Tr/*"))]
    np.testing.assert_allclose(spacings, [(1, 1, 1), (0.742, 0.742, 2.5), (1, 1, 1)] * 2, rtol=1e-5)
    assert notes.endswith(f"3Dircadb's own: {LAYOUTS[layout][1].format(45)}\n")


def test_a_patient_of_both_lits_and_3dircadb_stays_on_one_side(source, run):
    layouts.lits(source / "lits", [1, 2, 3, *range(28, 32), *range(43, 48)])
    layouts.ircadb(source / "ircadb", [1, 2, 3, 4, *range(16, 21)])
    second = run("ircadb", "--test-cases", "5", name="ircadb", source=source / "ircadb")[0]
    first = run("lits", "--test-cases", "9", name="more held out", source=source / "lits")[0]
    with pytest.raises(InputError, match=r"ircadb_0\d is for training, but is the same patient as lits_0"):
        select([first, second], whole=["ircadb"])
    first = run("lits", "--test-cases", "5", name="lits", source=source / "lits")[0]
    for fold in range(4):
        for options in ({"whole": ["ircadb"]}, {"whole": ["lits"]}):
            selection = select([first, second], fold, **options)
            train, validation = (
                {int(case.name[-2:]) + 27 * ("ircadb" in case.name) for case in cases}
                for cases in (selection.train, selection.validation)
            )
            assert validation and not train & validation
    with pytest.raises(InputError, match="in val in another, as (lits|ircadb)_.*--train_on_all"):
        select([first, second])


@pytest.mark.parametrize("layout", ["lits", "msd"])
def test_one_persons_scans_in_lits_stay_together(layout, source, run):
    LAYOUTS[layout][0](source, [1, 2, 8, 9, 10, 14, 15])
    together = [{LAYOUTS[layout][1].format(n) for n in group} for group in ((8, 9, 10), (14, 15))]
    dataset = read_dataset(run(layout)[0])
    for side in (dataset.cases, *(split.val for split in dataset.splits)):
        assert all(group <= {*side} or group.isdisjoint(side) for group in together)
    assert all(split.val for split in dataset.splits)


def test_a_tilted_scan_is_written_so_that_itk_and_nibabel_agree(source, run):
    scan, _, liver = phantom(1)
    tilted = layouts.NIFTI_AFFINE.copy()
    tilted[1, 2] = 5
    write_nifti(source / "volume-1.nii", scan.voxels, tilted)
    write_nifti(source / "segmentation-1.nii", liver, tilted)
    dataset, notes = run("lits")
    image, mask = (
        sitk.ReadImage(dataset / f"{name}.nii.gz") for name in ("imagesTr/lits_001_0000", "labelsTr/lits_001")
    )
    values, labels = sitk.GetArrayFromImage(image), sitk.GetArrayFromImage(mask)
    assert np.array_equal(values[labels == 2], scan.voxels[liver == 2]) and "tilted" in notes
    assert (values[[0, -1]][:, [0, -1]] < -900).all()
    centre = mask.TransformContinuousIndexToPhysicalPoint(np.argwhere(labels.T == 2).mean(0).tolist())
    true = nib.affines.apply_affine(tilted, np.argwhere(liver.T == 2).mean(0))
    np.testing.assert_allclose(np.multiply(centre, [-1, -1, 1]), true, atol=3)


def test_nnunet_is_told_to_reorient_only_mixed_voxel_orders(source, run):
    layouts.lits(source, [1, 2])
    assert "WithReorient" not in (run("lits")[0] / "dataset.json").read_text()
    scan = layouts.turned(phantom(3)[0], 1)
    write_nifti(source / "test-volume-3.nii", scan.voxels, scan.grid.affine @ REVERSE_AXES)
    assert "SimpleITKIOWithReorient" in (run("lits", name="mixed")[0] / "dataset.json").read_text()


def test_whole_organ_makes_tumours_liver(source, run):
    layouts.lits(source, [1])
    dataset, _ = run("lits", "--whole-organ")
    assert read_dataset(dataset).labels == {"liver": 1}
    np.testing.assert_array_equal(in_phantom_order(dataset / "labelsTr/lits_001.nii.gz"), phantom(1)[2] > 0)


def test_nih_withdrawn_cases_are_left_out(source, run):
    layouts.nih_pancreas(source, [2, 25, 70])
    shutil.rmtree(source / "manifest-1/Pancreas-CT/PANCREAS_0070")
    dataset, notes = run("nih-pancreas")
    assert names(dataset / "labelsTr") == ["nih_0002"]
    assert "case 2: nih_0025" in notes and "no scan: nih_0070" in notes


def test_a_mask_that_the_scan_cannot_confirm_keeps_the_published_order_with_a_note(source, run):
    layouts.lits(source, [1])
    noise = np.random.default_rng(0).integers(-100, 100, layouts.GRID.shape, np.int16)
    write_nifti(source / "Training Batch 1/volume-1.nii", noise)
    write_nifti(source / "Training Batch 1/segmentation-1.nii", phantom(1)[2], np.eye(4))
    dataset, notes = run("lits")
    np.testing.assert_array_equal(in_phantom_order(dataset / "labelsTr/lits_001.nii.gz"), phantom(1)[2])
    assert "look at an overlay: lits_001" in notes


def test_a_mask_that_only_may_be_reversed_is_refused():
    scan, organs, _ = phantom(1)
    noise = np.random.default_rng(0).normal(0, 110, organs.shape)
    faint = replace(scan, voxels=noise + 100 * (organs == 1))
    with pytest.raises(InputError, match="columns reversed, but the scan leaves doubt"):
        alignment.aligned((organs[..., ::-1] == 1).astype(np.uint8), faint, [])


@pytest.mark.parametrize("tumour", ["livertumor", "livertumors", "livertumor2", "tumor"])
def test_ircadb_tumours_by_any_of_their_names(tumour, source, run):
    layouts.ircadb(source, [2], tumour)
    check_case(run("ircadb")[0], "ircadb", 2)


def test_msd_channels_are_split_and_its_own_test_images_kept(source, run):
    layouts.msd(source, [1, 2], ["T2", "ADC"], unlabelled=[3, 4])
    (source / "imagesTs/liver_4.nii.gz").unlink()
    dataset, notes = run("msd")
    read = read_dataset(dataset)
    assert (read.channels, read.labels, read.licence) == (["T2", "ADC"], {"liver": 1, "cancer": 2}, "CC-BY-SA 4.0")
    check_case(dataset, "msd", 2)
    np.testing.assert_array_equal(in_phantom_order(read.cases["liver_2"][0][1]), phantom(102)[0].voxels)
    assert names(dataset / "imagesTs") == ["liver_3_0000", "liver_3_0001"] and "absent: liver_4" in notes


def edit_json(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def claim_size(*size):
    def edit(path):
        header = nib.Nifti1Image(np.zeros((2, 2, 2), np.uint8), np.eye(4)).header
        header.set_data_shape(size)
        with nib.openers.Opener(path, "wb") as file:
            header.write_to(file)

    return edit


def picture(*shape, grey=0):
    return lambda path: Image.fromarray(np.full(shape, grey, np.uint8)).save(path)


def nifti(change, affine=layouts.NIFTI_AFFINE):
    return lambda path: write_nifti(path, change(phantom(2)[2]), affine)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-30])


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


LISTED = {"image": "./imagesTr/liver_2.nii.gz", "label": "./labelsTr/liver_2.nii.gz"}
FAULTS = [
    ("chaos-ct", "**/Ground", remove, "holds no CT/2/Ground"),
    ("chaos-ct", "**/liver_GT_003.png", remove, "5 masks for 6 slices"),
    ("chaos-ct", "**/liver_GT_003.png", truncate, "liver_GT_003.png: it is truncated"),
    ("chaos-ct", "**/liver_GT_003.png", picture(44, 36), "it is 36×44, but its slice is 44×36"),
    ("chaos-ct", "**/i0002*", truncate, "i0002,0000b.dcm is truncated"),
    ("chaos-ct", "Train_Sets", lambda path: shutil.copytree(path, path.with_name("copy")), "are the same patient"),
    ("chaos-t2", "**/*3.png", picture(36, 44, grey=80), "grey level 80"),
    ("chaos-t1", "**/OutPhase", lambda path: path.rename(path.with_name("InPhase") / "x"), "holds 2 scans"),
    ("lits", "*/segmentation-2.nii", remove, "holds no segmentation-2.nii"),
    ("lits", "*/segmentation-2.nii", truncate, "segmentation-2.nii: it is truncated"),
    ("lits", "*/segmentation-2.nii", nifti(lambda mask: mask * 2), "values of 0 to 4"),
    ("lits", "*/segmentation-2.nii", nifti(lambda mask: mask / 2), "not whole labels"),
    ("lits", "*/segmentation-2.nii", claim_size(30000, 30000, 30000), "but its scan has 44×36×6"),
    ("lits", "*/volume-2.nii", claim_size(30000, 30000, 30000), "over the limit"),
    ("nih-pancreas", "TCIA*", remove, "holds no label0002.nii.gz"),
    ("nih-pancreas", "**/1-000.dcm", remove, "but its scan has 44×36×5"),
    ("ircadb", "**/MASKS_DICOM", remove, "no MASKS_DICOM or MASKS_DICOM.zip"),
    ("ircadb", "**/liver", remove, "no liver folder"),
    ("ircadb", "**/livertumor01/image_5", remove, "its slices are not the scan's"),
    ("msd", "labelsTr/*", remove, "mask of case liver_2 is missing"),
    (
        "msd",
        "labelsTr/*",
        nifti(lambda mask: mask * 0 + np.eye(36, 44, dtype=np.uint8), np.eye(4)),
        "nor do its edges fit",
    ),
    ("msd", "dataset.json", edit_json(modality={"0": "T2", "1": "ADC"}), "lists 2 modalities"),
    ("msd", "dataset.json", edit_json(labels={"background": 0, "liver": 1}), "give the Decathlon's own file"),
    ("msd", "dataset.json", edit_json(labels={"0": "background", "2": "liver"}), "labels must be numbered"),
    ("msd", "dataset.json", edit_json(labels={"0": "background", "1": "a", "2": "a"}), "two labels have one name"),
    ("msd", "dataset.json", edit_json(training=[LISTED, LISTED]), "lists case liver_2 twice"),
    ("msd", "dataset.json", edit_json(training=[LISTED | {"image": "../liver_2.nii.gz"}]), "training[0].image"),
]


@pytest.mark.parametrize(("layout", "pattern", "spoil", "message"), FAULTS, ids=[fault[3] for fault in FAULTS])
def test_faults_are_named_and_leave_nothing(layout, pattern, spoil, message, source, refusal):
    LAYOUTS[layout][0](source, [2])
    (path,) = source.glob(pattern)
    spoil(path)
    assert message in refusal(layout)


def test_the_voxel_limit_counts_all_channels(source, refusal):
    layouts.msd(source, [2], ["T2", "ADC"])
    claim_size(1000, 1000, 1000, 2)(source / "imagesTr/liver_2.nii.gz")
    assert "over the limit" in refusal("msd")


def test_wrong_sources_options_and_outputs(source, run, refusal, tmp_path):
    assert "no such file" in refusal("lits")
    layouts.chaos_mr(source, [1])
    for layout in LAYOUTS.keys() - {"chaos-t2"}:
        assert "unpacked" in refusal(layout)
    assert "--whole-organ" in refusal("chaos-t2", "--whole-organ")
    assert "cannot hold out 1 of 1" in refusal("chaos-t2", "--test-cases", "1")
    assert "cannot hold out -1" in refusal("chaos-t2", "--test-cases=-1")
    (tmp_path / "dataset").mkdir()
    run("chaos-t2")
    assert "exists already" in refusal("chaos-t2")


def damage(path, rng):
    data = bytearray(path.read_bytes())
    kind = rng.choice(["bytes", "bytes", "bytes", "cut", "zeros", "remove", "folder"])
    if kind in ("remove", "folder"):
        path.unlink()
        return path.mkdir() if kind == "folder" else None
    start = rng.randrange(min(len(data), rng.choice([130, 350, 1200, len(data)])))
    patch = {"bytes": rng.randbytes(rng.randint(1, 4)), "zeros": bytes(40), "cut": b""}[kind]
    data[start : start + len(patch) if patch else None] = patch
    path.write_bytes(data)


def junk(rng, value):
    """The JSON value with one part replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = junk(rng, value[key])
        return value
    texts = ["", " ", "ignore", "Background", "\ud800", "\0", "/a/b.nii", "a/../b.nii", "imagesTr/x.nii", "é" * 300]
    return rng.choice([None, -1, 1e400, True, [], {}, [[]], {"0": "a"}, {"-1": "a"}, {"9" * 30: "a"}, *texts])


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:::pydicom")
@pytest.mark.parametrize(
    "seeds", [range(24), pytest.param(range(24, 300), marks=pytest.mark.full)], ids=["few", "many"]
)
@pytest.mark.parametrize("layout", ["chaos-ct", "chaos-t2", "lits", "nih-pancreas", "ircadb", "msd"])
def test_fuzzed_downloads(layout, seeds, source, tmp_path, capfd):
    """Whatever is damaged, the result is a dataset that reads, or one line and nothing else."""
    layouts.msd(source, [1], ["T2", "ADC"]) if layout == "msd" else LAYOUTS[layout][0](source, [1])
    refused = 0
    for seed in seeds:
        rng, work = random.Random(seed), tmp_path / "work"
        copy = shutil.copytree(source, work / "source")
        if layout == "msd" and seed % 2:
            (copy / "dataset.json").write_text(json.dumps(junk(rng, json.loads((copy / "dataset.json").read_text()))))
        else:
            damage(rng.choice(sorted(path for path in copy.rglob("[!.]*") if path.is_file())), rng)
        try:
            main(["import", layout, str(copy), str(work / "dataset")])
        except SystemExit as error:
            refused += 1
            assert error.code.startswith("error: ") and list(work.iterdir()) == [copy], seed
            assert not capfd.readouterr().err, seed
        else:
            (case,) = select([work / "dataset"], "all").train
            noted = "mask is empty" in capfd.readouterr().err
            assert read_case(case)[1].voxels.any() != noted, seed
        shutil.rmtree(work)
    assert refused > len(seeds) / 5


def test_held_out_cases_are_segmented_and_scored_without_torch(source, tmp_path, phantom_model):
    layouts.chaos_ct(source, [1, 2])
    script = """
import sys
from sgunet_plugin.cli import main
source, model = sys.argv[1:]
main(["import", "chaos-ct", source, "data", "--test-cases", "1"])
main(["segment", "data/imagesTs", "-o", "masks", "--model", model])
main(["evaluate", "masks", "data/labelsTs", "--json", "--by-slice"])
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", script, source, phantom_model]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    report = json.loads(output[output.index("{") :])
    assert list(report["cases"]) == names(tmp_path / "data/labelsTs") and report["mean"]["1"]["dice"] > 0.7


@pytest.mark.full
def test_a_killed_import_leaves_no_dataset_and_can_be_run_again(source, tmp_path, run):
    layouts.lits(source, range(300))
    with subprocess.Popen(
        [sys.executable, "-m", "sgunet_plugin", "import", "lits", source, tmp_path / "dataset"]
    ) as job:
        while not any(tmp_path.glob(".partial-*/dataset/labels*")):
            assert job.poll() is None
            time.sleep(0.005)
        job.kill()
    assert not (tmp_path / "dataset").exists()
    assert len(read_dataset(run("lits")[0]).cases) == 231


@pytest.mark.full
def test_nnunet_verifies_every_layout(source, run, monkeypatch, capfd):
    from multiprocessing.pool import ThreadPool

    from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity

    # Its own pool would import torch again for each check.
    monkeypatch.setattr("multiprocessing.context.SpawnContext.Pool", lambda _, count: ThreadPool(count))
    for layout, (write, _, _) in LAYOUTS.items():
        layouts.msd(source / layout, [1, 2], ["T2", "ADC"]) if layout == "msd" else write(source / layout, [1, 2])
        verify_dataset_integrity(str(run(layout, name=layout, source=source / layout)[0]), 1)
        assert "Warning" not in capfd.readouterr().out


@pytest.mark.full
def test_real_chaos_t2_voxel_for_voxel(as_published, real_data, run):
    dataset, notes = run("chaos-t2", source=as_published / "CHAOS")
    for file in ("imagesTr/chaos_02_0000.nii.gz", "labelsTr/chaos_02.nii.gz"):
        ours, theirs = nib.load(dataset / file), nib.load(real_data / "chaos_mr_t2" / file)
        np.testing.assert_array_equal(ours.dataobj, theirs.dataobj)
        np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-3)
    assert read_dataset(dataset).labels == read_dataset(real_data / "chaos_mr_t2").labels and not notes


@pytest.mark.full
def test_real_chaos_ct_mask_lies_on_the_liver(as_published, run, sgunet, tmp_path):
    dataset, notes = run("chaos-ct", source=as_published / "CHAOS")
    sgunet("segment", dataset / "imagesTr", "-o", tmp_path / "masks", check=True)
    report = json.loads(sgunet("evaluate", tmp_path / "masks", dataset / "labelsTr", "--json", check=True).stdout)
    assert report["cases"]["chaos_ct_03"]["1"]["dice"] > 0.9 and not notes


@pytest.mark.full
def test_real_masks_are_never_turned_and_flipped_ones_never_confirmed(real_data):
    true, flipped = [], []
    for name, organs in [("btcv_ct", ["liver", "pancreas"]), ("chaos_mr_t1", [None]), ("chaos_mr_t2", [None])]:
        dataset = read_dataset(real_data / name)
        for (image,), mask in dataset.cases.values():
            scan, labels = read_volume(image), read_mask(mask).voxels
            for organ in organs:
                chosen = (labels == dataset.labels[organ]).view(np.uint8) if organ else labels
                scores = alignment.outline_scores(chosen, scan)
                true, flipped = [*true, scores[0]], [*flipped, max(scores[1:])]
    true, flipped = np.array(true), np.array(flipped)
    assert flipped.max() < alignment.FITS and (flipped - true).max() < alignment.CLEARLY_BETTER
    assert np.mean(true >= alignment.FITS) > 0.75

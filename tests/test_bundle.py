"""The MONAI bundle, through its real commands."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import monai.bundle
import numpy as np
import onnx
import pytest
import torch
from voxel_orders import ORDERS, reordered

import sgunet_plugin
from sgunet_plugin.cli import main
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid, write_phantom_dataset
from sgunet_plugin.errors import one_line
from sgunet_plugin.imaging.io import read_mask, read_volume, write_volume
from sgunet_plugin.inference.model import Model
from sgunet_plugin.training.checkpoints import load_safely
from sgunet_plugin.training.network_files import read_trained

CONFIGS = Path(__file__).parents[1] / "bundle" / "configs"
TRAIN = str(CONFIGS / "train.json")
GRID = phantom_grid((16, 30, 36), (10, 8, 8.8))
SMALL = {"batch_size": 2, "network_def#widths": [16, 16, 32, 32, 32], "network_def#depths": [1] * 5}
LEARNS = SMALL | {"epochs": 8, "steps_per_epoch": 20}
BRIEF = SMALL | {"epochs": 1, "steps_per_epoch": 2}

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


def command(*configs, launcher=(), **settings):
    options = [part for key, value in settings.items() for part in (f"--{key}", str(value))]
    run = ["-m", "monai.bundle", "run", "training", "--config_file", str([TRAIN, *map(str, configs)])]
    return [sys.executable, *launcher, *run, *options]


def train(dataset, output, **settings):
    monai.bundle.run("training", config_file=TRAIN, dataset_dir=str(dataset), output_dir=str(output), **settings)
    return load_safely(output / "checkpoint.pt")


def refusal(work, *arguments, **options):
    with pytest.raises(RuntimeError) as caught:
        work(*arguments, **options)
    return one_line(caught.value)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantoms")
    write_phantom_dataset(folder, 6, 1, GRID)
    return folder


@pytest.fixture(scope="module")
def finished(dataset, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished") / "é run"
    result = subprocess.run(command(dataset_dir=dataset, output_dir=output, **LEARNS), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "left" in result.stdout
    return shutil.move(output, output.with_name("moved"))


def test_a_run_leaves_a_complete_bundle_and_scores(finished):
    configs = {f"configs/{name}.json" for name in ("metadata", "train", "inference", "evaluate", "multi_gpu_train")}
    rest = {"configs/logging.conf", "docs/README.md", "LICENSE", "models/model.pt", "model.onnx", "checkpoint.pt"}
    rest |= {"docs/data_license.txt"}
    found = {str(path.relative_to(finished)) for path in finished.rglob("*") if path.is_file()}
    assert found == configs | rest | {"progress.png", "validation.json"}
    scores = json.loads((finished / "validation.json").read_text())
    assert list(scores["cases"]) == ["phantom_00", "phantom_05"]
    assert min(organ["dice"] for organ in scores["mean"].values()) > 0.75


def test_no_exported_model_contains_the_saae(finished):
    checkpoint = load_safely(finished / "checkpoint.pt")
    assert any(name.startswith("autoencoder.") for name in checkpoint["shape_guidance"])
    segmenter = set(read_trained(finished).build().state_dict())
    assert set(load_safely(finished / "models" / "model.pt")) == segmenter
    stored = {tensor.name.removeprefix("network.") for tensor in onnx.load(finished / "model.onnx").graph.initializer}
    assert stored <= segmenter


def test_monais_own_checks_pass(finished):
    for root in (finished / "configs", CONFIGS):
        for name, kind in (("train", "train"), ("inference", "infer")):
            workflow = monai.bundle.create_workflow(config_file=str(root / f"{name}.json"), workflow_type=kind)
            assert workflow.check_properties() == []
        files = {"meta_file": str(root / "metadata.json"), "config_file": str(root / "inference.json")}
        monai.bundle.verify_net_in_out("network_def", **files, device="cpu")
        monai.bundle.verify_metadata(
            files["meta_file"], filepath=str(Path(__file__).parent / "fixtures/meta_schema.json")
        )


def test_the_bundles_inference_gives_the_commands_mask(finished, tmp_path):
    scan = reordered(make_phantom(77, phantom_grid((31, 41, 50), (5, 6, 6.5)))[0], ORDERS[21])
    write_volume(scan, tmp_path / "in" / "a.b.nii.gz")
    config = str(finished / "configs" / "inference.json")
    monai.bundle.run(
        "inference", config_file=config, dataset_dir=str(tmp_path / "in"), output_dir=str(tmp_path / "out")
    )
    sgunet_plugin.segment(tmp_path / "in" / "a.b.nii.gz", finished / "model.onnx", tmp_path / "fast.nii.gz")
    assert len(np.unique(read_mask(tmp_path / "fast.nii.gz").voxels)) == 5
    assert np.array_equal(*(read_mask(tmp_path / name).voxels for name in ("out/a.b.nii.gz", "fast.nii.gz")))
    same_folder = {"dataset_dir": str(tmp_path / "in"), "output_dir": str(tmp_path / "in")}
    assert "replace an input" in refusal(monai.bundle.run, "inference", config_file=config, **same_folder)
    write_volume(scan.with_labels(np.ones(scan.grid.shape, np.uint8), {}), tmp_path / "labels" / "a.b.nii.gz")
    labels = same_folder | {"output_dir": str(tmp_path / "labels")}
    monai.bundle.run("inference", config_file=config, **labels)
    assert [read_mask(path).voxels.all() for path in tmp_path.glob("labels/set_aside/*/a.b.nii.gz")] == [True]
    assert "cannot use" in refusal(monai.bundle.run, "inference", config_file=config, device="cuda:99", **labels)


def test_a_finished_bundle_runs_another_model_with_that_models_own_network(finished, phantom_model, tmp_path):
    write_volume(make_phantom(77)[0], scan := tmp_path / "scan.nii")
    options = {"dataset_dir": str(scan), "output_dir": str(tmp_path), "model": str(phantom_model)}
    for _ in range(2):  # its own mask may be replaced
        monai.bundle.run("inference", config_file=str(finished / "configs" / "inference.json"), **options)
    expected = Model(phantom_model).run([read_volume(scan)]).mask.voxels
    assert np.mean((mask := read_mask(tmp_path / "scan.nii.gz")).voxels != expected) < 1e-5
    assert not (tmp_path / "set_aside").exists()
    write_volume(replace(mask, voxels=mask.voxels % 4), tmp_path / "scan.nii.gz")  # an edit that keeps the names
    monai.bundle.run("inference", config_file=str(finished / "configs" / "inference.json"), **options)
    assert [read_mask(path).voxels.max() for path in tmp_path.glob("set_aside/*/scan.nii.gz")] == [3]


def test_evaluate_repeats_the_scores_and_refuses_training_cases(finished, dataset, tmp_path):
    configs = [str(finished / "configs" / f"{name}.json") for name in ("train", "evaluate")]
    options = {"config_file": configs, "dataset_dir": str(dataset), "output_dir": str(tmp_path)}
    monai.bundle.run(**options)
    assert (tmp_path / "validation.json").read_text() == (finished / "validation.json").read_text()
    assert "phantom_01: the model trained on it" in refusal(monai.bundle.run, fold=1, **options)


@pytest.mark.parametrize("source", [".", "checkpoint.pt", "models/model.pt"])
def test_export_gives_the_runs_own_model(finished, tmp_path, source):
    main(["export", str(finished / source), "-o", str(tmp_path / "again.onnx")])
    again, first = Model(tmp_path / "again.onnx"), Model(finished)
    scan = make_phantom(77, GRID)[0]
    assert again.spec == first.spec
    assert np.array_equal(again.run([scan]).mask.voxels, first.run([scan]).mask.voxels)


def test_export_runs_no_code_from_a_checkpoint(finished, tmp_path):
    checkpoint = load_safely(finished / "checkpoint.pt")
    checkpoint["trained"]["definition"] = {"_target_": "os.mkdir", "path": str(tmp_path / "ran")}
    torch.save(checkpoint, tmp_path / "named.pt")
    torch.save({"trained": Path("any pickled object")}, tmp_path / "pickled.pt")
    for name, cause in (("named.pt", "no network 'os.mkdir'"), ("pickled.pt", "more than weights")):
        with pytest.raises(SystemExit, match=cause):
            main(["export", str(tmp_path / name), "-o", str(tmp_path / "model.onnx")])
    assert not (tmp_path / "ran").exists()


def test_after_kill_9_the_same_command_resumes_to_the_same_weights(finished, dataset, tmp_path):
    run = command(dataset_dir=dataset, output_dir=tmp_path, **LEARNS)
    with subprocess.Popen(run, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "checkpoint.pt").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGSTOP)
        assert "another run is training" in refusal(train, dataset, tmp_path, **LEARNS)
        process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "model.onnx").exists()
    result = subprocess.run(run, capture_output=True, text=True)
    assert "Resuming after epoch" in result.stdout, result.stderr
    resumed, whole = (load_safely(folder / "checkpoint.pt") for folder in (tmp_path, finished))
    torch.testing.assert_close(resumed["trained"]["weights"], whole["trained"]["weights"], rtol=0, atol=0)
    for name in (name for name in whole["shape_guidance"] if name.startswith("autoencoder.")):
        assert torch.equal(resumed["shape_guidance"][name], whole["shape_guidance"][name])


def test_a_kill_while_finishing_is_finished_without_more_training(dataset, tmp_path):
    before = train(dataset, tmp_path, **BRIEF)
    (tmp_path / "model.onnx").unlink()
    assert "other --seed" in refusal(train, dataset, tmp_path, **BRIEF, seed=1)
    after = train(dataset, tmp_path, **BRIEF)
    assert (tmp_path / "model.onnx").exists()
    assert after["position"] == before["position"]


def test_a_run_keeps_the_hidden_files_that_were_in_its_folder(dataset, tmp_path):
    theirs = [tmp_path / ".cache" / "mine.txt", tmp_path / "other job" / ".partial-1" / "mask.nii"]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.touch()
    train(dataset, tmp_path, **BRIEF)
    assert all(path.exists() for path in theirs)


def test_a_shipped_models_name_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    (tmp_path / "mr").mkdir()
    monkeypatch.chdir(tmp_path)
    assert read_trained("mr").spec.modality == "MR"


def test_a_batch_too_small_to_normalise_is_refused(dataset, tmp_path):
    settings = {"pretrained": "ct", "batch_size": 1, "patch_size": [8, 32, 32]}
    assert "raise --batch_size" in refusal(train, dataset, tmp_path, **settings)


def test_a_finished_run_and_other_peoples_files_are_not_overwritten(finished, dataset, tmp_path):
    assert "finished run" in refusal(train, dataset, finished, **LEARNS)
    (tmp_path / "configs").mkdir()
    assert "would replace its configs" in refusal(train, dataset, tmp_path, **BRIEF)


def test_a_mistyped_override_is_one_line(dataset, tmp_path):
    result = subprocess.run(command(dataset_dir=dataset, output_dir=tmp_path, minuts=3), capture_output=True, text=True)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1] == "error: --minuts is not a setting of this config; did you mean --minutes?"
    assert list(tmp_path.iterdir()) == []


def test_a_mistyped_setting_in_an_edited_config_is_refused_but_not_a_comment_or_an_entry_point(dataset, tmp_path):
    edited = shutil.copytree(CONFIGS, tmp_path / "configs") / "train.json"
    added = {"_note": "mine", "greet": ["$print(@seed)"], "go": "%training", "learning_rte": 0.1}
    edited.write_text(json.dumps(json.loads(edited.read_text()) | added))
    assert "did you mean --learning_rate?" in refusal(monai.bundle.run, "training", config_file=str(edited))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"train#handler": []}, "train::handler is not a setting"),
        ({"train#trainer#max_epoch": 3}, "max_epoch"),
        ({"network_def#detla": 1}, "detla"),
        ({"preset": "quick"}, "--preset is 'quick'"),
        ({"train#patch#degres": 5}, "degres"),
        ({"train#augmentations": [{"kind": "fatty_organ", "prob": 0, "organ": "pancreas"}]}, "names 'pancreas'"),
        ({"minutes": 1}, "choose one"),
        ({"device": "cuda:99"}, "use --device cpu"),
        ({"epochs": 0}, "Expected int >= 1"),
        ({"batch_size": 0}, "Expected int >= 1"),
        ({"piece_rules": {"lung": {}}}, "'lung'"),
    ],
)
def test_bad_settings_are_refused_before_training(dataset, tmp_path, settings, cause):
    assert cause in refusal(train, dataset, tmp_path, **BRIEF | settings)
    assert not (tmp_path / "checkpoint.pt").exists()


def test_overriding_the_loss_a_transform_or_the_seed_changes_the_run(dataset, tmp_path):
    overrides = [
        {},
        {"loss": {"_target_": "DiceLoss", "to_onehot_y": True, "softmax": True}},
        {"train#augmentations": [{"kind": "removal", "prob": 1, "organs": [["Kidney Left"]]}]},
        {"seed": 1},
        {"saae": "false"},
    ]
    runs = [train(dataset, tmp_path / str(i), **BRIEF, **override, fold="all") for i, override in enumerate(overrides)]
    assert len({run["trained"]["weights"]["head.weight"].numpy().tobytes() for run in runs}) == len(overrides)
    assert runs[-1]["shape_guidance"] is None


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(dataset, tmp_path):
    loss = "$(lambda n: lambda logits, _: logits.mean() * (1 if next(n) < 4 else float('nan')))(iter(range(9)))"
    settings = BRIEF | {"epochs": 4, "loss": loss}
    assert "NaN" in refusal(train, dataset, tmp_path, **settings)
    kept = load_safely(tmp_path / "checkpoint.pt")
    assert kept["position"][0] == 2
    assert all(tensor.isfinite().all() for tensor in kept["trained"]["weights"].values())
    assert not (tmp_path / "model.onnx").exists()


def test_minutes_fit_the_whole_schedule(dataset, tmp_path):
    run = train(dataset, tmp_path, **SMALL, minutes=0.03, steps_per_epoch=10**6)
    _, _, seconds, progress = run["position"]
    assert (progress, seconds >= 1.8) == (1, True)
    assert run["history"][-1]["dice"].keys() == {"dice", "saae_dice"}


def test_the_paper_preset_trains_the_papers_network_with_its_recipe(dataset, tmp_path):
    run = train(dataset, tmp_path, preset="paper", labels="liver", epochs=1, steps_per_epoch=2, batch_size=2)
    assert run["trained"]["definition"]["name"] == "paper"
    assert run["trained"]["spatial_dims"] == 2
    assert run["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.001 * 0.5**0.9)
    assert Model(tmp_path).spec.channels[0].window == (-200, 250)


def test_several_mr_channels_and_sparse_label_values(dataset, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    for path in list(data.glob("images*/*")):
        scan = read_volume(path)
        write_volume(replace(scan, voxels=np.maximum(scan.voxels + 150, 0)), path)
        write_volume(
            replace(scan, voxels=np.abs(scan.voxels) // 2), path.with_name(path.name.replace("_0000", "_0001"))
        )
    for path in data.glob("labelsTr/*"):
        mask = read_volume(path)
        write_volume(replace(mask, voxels=np.array([0, 300, 7, 7, 0], np.uint16)[mask.voxels], names={}), path)
    labels = {"background": 0, "$1 + kidneys": 7, "liver": 300}
    (data / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T1", "1": "T2"}, "labels": labels}))
    train(data, tmp_path / "run", **SMALL, epochs=2)
    config = str(tmp_path / "run" / "configs" / "inference.json")
    monai.bundle.run(config_file=config, dataset_dir=str(data / "imagesTs"), output_dir=str(tmp_path / "masks"))
    mask = sgunet_plugin.segment(data / "imagesTs" / "phantom_06_0000.nii.gz", tmp_path / "run")
    assert set(np.unique(mask.dataobj)) == {0, 7, 300}
    assert read_mask(tmp_path / "masks" / "phantom_06_0000.nii.gz").names == {7: "$1 + kidneys", 300: "liver"}


def test_fine_tuning_starts_from_a_model_files_weights_and_matches_labels_by_name(finished, dataset, tmp_path):
    settings = {"epochs": 1, "steps_per_epoch": 1, "learning_rate": 1e-9, "labels": "spleen,other=liver"}
    new = train(dataset, tmp_path, pretrained=str(finished / "model.onnx"), **settings)["trained"]["weights"]
    old = load_safely(finished / "models" / "model.pt")
    torch.testing.assert_close(new["stem.0.weight"], old["stem.0.weight"])
    torch.testing.assert_close(new["head.weight"][:2], old["head.weight"][[0, 4]])


def test_an_organs_name_means_the_same_in_any_spelling(finished, dataset, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    text = (data / "dataset.json").read_text().replace("left_kidney", "Left Kidney")
    (data / "dataset.json").write_text(text.replace("right_kidney", "kidney_right"))
    settings = {"epochs": 1, "steps_per_epoch": 1, "learning_rate": 1e-9, "labels": "Kidney_L,Kidney_R"}
    settings |= {"pretrained": str(finished), "piece_rules": {"left kidney": {"min_ml": 3}}}
    new, old = train(data, tmp_path / "run", **settings)["trained"]["weights"], read_trained(finished).weights
    torch.testing.assert_close(new["head.weight"], old["head.weight"][[0, 3, 2]])
    assert [label.min_ml for label in Model(tmp_path / "run").spec.labels] == [3, 0]


def test_an_extra_dataset_changes_the_run_but_cannot_leak_a_validation_scan(dataset, tmp_path):
    extra = shutil.copytree(dataset, tmp_path / "extra")
    settings = BRIEF | {"train#augmentations": [{"kind": "painted_contrast", "prob": 1, "cases": "extra"}]}
    plain = train(dataset, tmp_path / "plain", **settings)["trained"]
    settings |= {"extra_dataset_dir": str(extra), "source_weights": {"extra": 0.9}}
    mixed = train(dataset, tmp_path / "mixed", **settings)["trained"]
    assert mixed["trained_on"] == plain["trained_on"]  # cases named like a validation case are left out
    assert not torch.equal(mixed["weights"]["head.weight"], plain["weights"]["head.weight"])
    for path in list(extra.glob("*Tr/phantom_00*")):
        path.rename(path.with_name(path.name.replace("phantom_00", "copy")))
    assert "same scan as extra/copy" in refusal(train, dataset, tmp_path / "leak", **settings)


def test_the_command_writes_out_a_bundle_that_runs_with_its_weights(finished, dataset, tmp_path):
    folder, scan = tmp_path / "é bundle", dataset / "imagesTs" / "phantom_06_0000.nii.gz"
    main(["bundle", str(folder), "--model", str(finished / "model.onnx")])
    assert {path.name for path in (folder / "configs").iterdir()} == {path.name for path in CONFIGS.iterdir()}
    config = str(folder / "configs" / "inference.json")
    monai.bundle.run(config_file=config, dataset_dir=str(scan), output_dir=str(tmp_path / "masks"))
    expected = np.asarray(sgunet_plugin.segment(scan, folder).dataobj).T
    assert expected.any() and np.array_equal(read_mask(tmp_path / "masks" / scan.name).voxels, expected)
    with pytest.raises(SystemExit, match="exists already"):
        main(["bundle", str(folder)])


def test_two_processes_train_one_model_and_one_saae(dataset, tmp_path, monkeypatch):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    launcher += ["--local-addr=127.0.0.1"]
    overlay, dump = tmp_path / "dump.json", {"_target_": "rank_dump.RankDump", "folder": str(tmp_path)}
    overlay.write_text(json.dumps({"train#handlers": [dump]}))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    settings = SMALL | {"minutes": 0.03, "steps_per_epoch": 5, "output_dir": tmp_path / "run"}
    run = command(CONFIGS / "multi_gpu_train.json", overlay, launcher=launcher, dataset_dir=dataset, **settings)
    result = subprocess.run(run, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    (*first, first_batch), (*second, second_batch) = (load_safely(tmp_path / f"rank{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first_batch, second_batch)
    assert (tmp_path / "run" / "model.onnx").exists()


def test_a_runs_saved_settings_repeat_it(dataset, tmp_path):
    extra = shutil.copytree(dataset, tmp_path / "extra")
    chosen = {"extra_dataset_dir": str(extra), "labels": "liver,kidneys=left_kidney+right_kidney", "theta2": 0.03}
    chosen |= {"train#patch#degrees": 20, "loss": {"_target_": "DiceLoss", "to_onehot_y": True, "softmax": True}}
    first = train(dataset, tmp_path / "first", **BRIEF, **chosen)
    monai.bundle.run(config_file=str(tmp_path / "first/configs/train.json"), output_dir=str(tmp_path / "again"))
    again = load_safely(tmp_path / "again" / "checkpoint.pt")
    assert again["settings"] == first["settings"]
    torch.testing.assert_close(again["trained"]["weights"], first["trained"]["weights"], rtol=0, atol=0)


def test_a_changed_header_keeps_a_run_from_resuming(dataset, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    train(data, tmp_path / "run", **BRIEF)
    (tmp_path / "run" / "model.onnx").unlink()
    for path in data.glob("*Tr/phantom_01*"):
        volume = read_volume(path)
        mirrored = replace(volume.grid, affine=np.diag([-1, 1, 1, 1]) @ volume.grid.affine)
        write_volume(replace(volume, grid=mirrored, header=None), path)
    assert "other data" in refusal(train, data, tmp_path / "run", **BRIEF)


def test_monai_loads_the_whole_trained_network(finished):
    loaded = monai.bundle.load(finished.name, bundle_dir=finished.parent, device="cpu")
    torch.testing.assert_close(loaded.state_dict(), load_safely(finished / "models" / "model.pt"))
    assert "Weights inherit the terms" in (finished / "LICENSE").read_text()


def test_a_first_pass_trains_and_travels_in_every_file(dataset, tmp_path):
    small = {"network_def#widths": [16] * 5, "patch_size": [16, 32, 32], "spacing": [10, 8, 8], "fold": "all"}
    first = train(dataset, tmp_path / "first", **BRIEF | small, preset="first_pass")
    assert "pose" in first["history"][0]["losses"]
    train(dataset, tmp_path / "main", **BRIEF, fold="all", first_pass=str(tmp_path / "first"))
    content = (tmp_path / "first" / "model.onnx").read_bytes()
    for source in ("model.onnx", "checkpoint.pt", "models/model.pt"):
        assert read_trained(tmp_path / "main" / source).first_pass == content
    assert "is not one" in refusal(train, dataset, tmp_path / "wrong", **BRIEF, first_pass=str(tmp_path / "main"))


def test_a_model_file_with_a_zeroed_block_is_refused(finished, tmp_path):
    content = bytearray((finished / "model.onnx").read_bytes())
    assert onnx.load_from_string(bytes(content)).metadata_props[-1].key == "sgunet_crc32"
    middle = len(content) * 3 // 4
    content[middle : middle + 64] = bytes(64)
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(sgunet_plugin.InputError, match="it is damaged"):
        Model(tmp_path)

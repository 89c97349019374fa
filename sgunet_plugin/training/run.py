"""One training run, from its settings to its model file."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from ignite.distributed import get_rank
from ignite.engine import Events
from monai.inferers import Inferer
from torch import nn

from sgunet_plugin.datasets.selection import Source
from sgunet_plugin.datasets.survey import survey
from sgunet_plugin.imaging.organs import canonical_name
from sgunet_plugin.inference.model import Model
from sgunet_plugin.inference.shipped import model_path
from sgunet_plugin.nn.losses import SegmentationLoss
from sgunet_plugin.nn.volume_network import VolumeNetwork, score_stride
from sgunet_plugin.training import setup
from sgunet_plugin.training.augmentation import usual_changes
from sgunet_plugin.training.augmentation.change import output_of
from sgunet_plugin.training.augmentation.cutting import Cutting
from sgunet_plugin.training.batches import Batches
from sgunet_plugin.training.calibration import calibrate
from sgunet_plugin.training.case_cache import CaseCache
from sgunet_plugin.training.checkpointing import Checkpointer
from sgunet_plugin.training.loop import ShapeGuidedTrainer
from sgunet_plugin.training.network_files import TrainedNetwork, origin_of, read_trained
from sgunet_plugin.training.patch_scores import score_patches
from sgunet_plugin.training.pretrained import inherited_first_pass, remembering
from sgunet_plugin.training.process import checked_device, training_process
from sgunet_plugin.training.progress import ProgressLog, log_outcome, plot_history
from sgunet_plugin.training.run_folder import RunFolder
from sgunet_plugin.training.settings import Settings
from sgunet_plugin.training.shape_guidance import ShapeGuidance
from sgunet_plugin.training.validation import choose_rules, report_scores, with_rules

logger = logging.getLogger(__name__)

#: With no teacher, the network labels the unlabelled scans itself once this share of the run is done.
OWN_TEACHER_FROM = 0.5
VALIDATION_CUTTING = Cutting(foreground=0.9, degrees=0, scale=0, tilt_degrees=0, warp=0)
MOST_VALIDATION_BATCHES = 8


def train(
    settings: Settings,
    publish: Callable[[TrainedNetwork], None] = lambda trained: None,
    loss: Callable[..., torch.Tensor] | None = None,
    inferer: Inferer | None = None,
    handlers: Sequence[Any] = (),
) -> None:
    """Train, or resume, and leave a model file in the output folder. `publish` adds files of its own before that."""
    settings.require("dataset_dir", "output_dir")
    device, folder = checked_device(settings.device), RunFolder(str(settings.output_dir))
    with training_process(device, settings.seed):
        folder.claim()
        run = Run(settings, folder, device, loss, inferer, handlers)
        run.fit()
        if get_rank() == 0:
            run.finish(publish)


class Run:
    """Making one checks everything that could stop it later."""

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        device: torch.device,
        loss: Callable[..., torch.Tensor] | None = None,
        inferer: Inferer | None = None,
        handlers: Sequence[Any] = (),
    ) -> None:
        self.settings, self.folder, recipe = settings, folder, settings.recipe
        self.pretrained = read_trained(settings.pretrained) if settings.pretrained else None
        teacher = Model(settings.teacher) if settings.teacher else None
        source = teacher or self.pretrained
        taught = list(source.spec.names.values()) if source else ()
        self.selection = setup.select_cases(settings, taught, self.pretrained.spec if self.pretrained else None)
        teacher = teacher or self._pretrained_teacher()
        self.facts = survey(self.selection)
        self.plan = setup.plan_run(settings, self.selection, self.facts, self.pretrained)
        self.definition = setup.define_network(settings, self.selection, self.plan, self.pretrained)
        self.network = setup.initial_network(self.definition, self.plan, self.pretrained).to(device)
        setup.describe(self.selection, self.plan, self.network)
        self.first_pass = model_path(settings.first_pass).read_bytes() if settings.first_pass else None
        if self.pretrained and not self.first_pass:
            self.first_pass = inherited_first_pass(self.pretrained, self.plan.spec, self.selection.train)
        self._warn_of_gaps(teacher)
        outputs = [*self.selection.labels.values(), *self.selection.auxiliary]
        self.cache = CaseCache(self.plan.spec, outputs, folder.cache, teacher)
        self.checkpointer = Checkpointer(folder.checkpoint, settings, self.facts, self.network, self.trained)
        schedule = remembering(settings, self.network, self.selection) if self.pretrained else settings
        wrapped: nn.Module = VolumeNetwork(self.network, self.plan.spatial_dims)
        self.trainer = ShapeGuidedTrainer(
            schedule,
            self._batches(),
            nn.parallel.DistributedDataParallel(wrapped) if dist.is_initialized() else wrapped,
            self._shape_guidance().to(device) if settings.saae else None,
            device,
            [ProgressLog(self._validate, settings.val_interval), self.checkpointer, *handlers],
            loss_function=loss or SegmentationLoss(recipe.alpha, recipe.dice),
            inferer=inferer,
        )
        for name in (name for change in self.trainer.batches.changes for name in change.named_organs()):
            output_of(name, self.plan.spec)
        if get_rank() == 0:
            self._export_draft(settings.piece_rules or {})

    def fit(self) -> None:
        if self.trainer.progress < 1:
            self.cache.fill(self.selection.validation, taught=False)
            self.cache.fill([*self.selection.train, *self.selection.others])
            self.trainer.add_event_handler(Events.EPOCH_STARTED, self._teach_itself)
            self.trainer.run()

    def finish(self, publish: Callable[[TrainedNetwork], None]) -> None:
        folder, validation, rules = self.folder, self.selection.validation, self.settings.piece_rules
        if rules is None:
            self._export_draft({})
            rules = choose_rules(Model(folder.draft), validation)
        trained = self._export_draft(rules)
        names, mean_dice = list(trained.spec.names.values()), dict[str, float]()
        if validation:
            mean_dice, observations = report_scores(Model(folder.draft), validation, names, folder.path)
            fitted = calibrate(observations)
            quality = {name: {"quality": msgspec.to_builtins(fitted.get(name))} for name in names}
            trained = self._export_draft(quality | {name: quality.get(name, {}) | rule for name, rule in rules.items()})
        plot_history(self.trainer.history, folder.path / "progress.png")
        publish(trained)
        self.checkpointer.save(self.trainer, trained)  # so that exporting the checkpoint includes the rules
        folder.draft.replace(folder.model)  # last, since it marks the run as finished
        folder.release()
        log_outcome(names, mean_dice, folder.model)

    def trained(self) -> TrainedNetwork:
        weights = {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}
        seen = {case.content_digest for case in (*self.facts.train, *self.facts.others)}
        seen |= set(self.pretrained.trained_on if self.pretrained else ())
        steps = self._earlier_steps + self.trainer.state.iteration
        spec = with_rules(self.plan.spec, self.settings.piece_rules or {})
        return TrainedNetwork(
            spec, self.definition, self.plan.spatial_dims, weights, sorted(seen), steps, self.first_pass
        )

    @property
    def _earlier_steps(self) -> int:
        return self.pretrained.steps if self.pretrained else 0

    def _export_draft(self, rules: dict[str, Any]) -> TrainedNetwork:
        trained = replace(self.trained(), spec=with_rules(self.plan.spec, rules))
        trained.export(self.folder.draft, self.network)
        return trained

    def _pretrained_teacher(self) -> Model | None:
        """A model for another modality lends its weights, but cannot read these scans."""
        selection = self.selection
        complete = all(len(case.known) >= len(selection.labels) for case in (*selection.train, *selection.others))
        if complete or self.pretrained is None or self.pretrained.spec.modality != selection.modality:
            return None
        self.pretrained.export(path := self.folder.cache / f"pretrained_{get_rank()}.onnx")
        return Model(path)

    def _teach_itself(self) -> None:
        if self.cache.teacher or not self.settings.unlabelled or self.trainer.progress < OWN_TEACHER_FROM:
            return
        path = self.folder.cache / f"teacher_{get_rank()}.onnx"
        if not path.exists():  # a resumed run keeps its labels
            self.trained().export(path, self.network)
        logger.info("Labelling the unlabelled scans with the network as it is now")
        self.cache.teacher = Model(path)
        self.cache.fill([*self.selection.train, *self.selection.others])

    def _batches(self) -> Batches:
        settings, recipe = self.settings, self.settings.recipe
        usual = usual_changes(self.selection.modality) if recipe.varies_intensity else ()
        changes = usual if settings.augmentations is None else settings.augmentations
        # A run that goes on from another must not see that one's patches again.
        seed = settings.seed, self._earlier_steps
        sizes = recipe.batch_size, settings.steps_per_epoch
        return Batches(self.selection.sources, self.cache, self.plan, recipe.cutting, changes, *sizes, seed)

    def _validate(self) -> dict[str, float]:
        if not self.selection.validation:
            return {}
        steps = min(MOST_VALIDATION_BATCHES, math.ceil(self.settings.steps_per_epoch / 8))
        fixed = {"cutting": VALIDATION_CUTTING, "changes": (), "steps": steps, "seed": (0,), "epoch": 0}
        sources = [Source("validation", self.selection.validation, 1)]
        return score_patches(self.trainer, replace(self.trainer.batches, sources=sources, **fixed))  # type: ignore[arg-type]

    def _shape_guidance(self) -> ShapeGuidance:
        size = [side // step for side, step in zip(self.plan.patch_size, score_stride(self.network), strict=True)]
        options: dict[Any, int] = self.settings.shape_options
        return self.settings.recipe.make_guidance(
            len(self.selection.labels), size[-self.plan.spatial_dims :], **options
        )

    def _warn_of_gaps(self, teacher: Model | None) -> None:
        inherited = self.pretrained.trained_on if self.pretrained else ()
        for case in (case for case in self.facts.validation if case.is_among(inherited)):
            logger.warning("The pretrained model trained on case %s, so its validation score will flatter", case.name)
        if teacher and (
            seen := sum(c.is_among(origin_of(teacher).get("trained_on", ())) for c in self.facts.validation)
        ):
            logger.info("The teacher trained on %d validation cases. It labels only other scans", seen)
        taught = set(map(canonical_name, teacher.spec.names.values() if teacher else ()))
        held = {output for case in (*self.facts.train, *self.facts.others) for output in case.classes}
        for output, label in enumerate(self.plan.spec.labels, 1):
            if output not in held and canonical_name(label.name) not in taught:
                logger.warning("No training case holds %s, so the model will never find it", label.name)

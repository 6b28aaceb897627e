"""Training stacks, each as a function that trains a model for `STEPS` steps, or goes on from half of them."""

import lightning
import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForImageClassification, Trainer, TrainingArguments

import ckpd_fast as ckpd
from tests.adapt.oracle import outputs

STEPS = 4
IMAGES, LABELS = torch.arange(4 * 3 * 8 * 8.0).square().sin().view(4, 3, 8, 8), torch.tensor([0, 1, 1, 0])


def original(base, dtype):
    """A ViT, whose keys transformers renames as it saves, with a new head."""
    torch.manual_seed(0)
    return AutoModelForImageClassification.from_pretrained(base, dtype=dtype).eval()


class Ours:
    save, merge, eject = (staticmethod(call) for call in (ckpd.save_adapter, ckpd.merge, ckpd.eject))

    method = "ckpd"

    @classmethod
    def adapt(cls, model, batches, resumed):
        # A run that resumes need not find the same plan.
        stats = ckpd.calibrate(model, [-x if resumed else x for x in batches], scaling="max")
        ckpd.inject(model, ckpd.decompose(model, stats, 4, None, method=cls.method), freeze=True)
        return model

    @staticmethod
    def load(model, folder):
        ckpd.load_adapter(model, folder)
        return model


class Guarded(Ours):
    method = "guarded"


class Peft:
    load = staticmethod(peft.PeftModel.from_pretrained)

    @staticmethod
    def adapt(model, batches, resumed):
        targets = [name for name, _ in model.named_modules() if name.endswith(("query", "value", "q_proj", "v_proj"))]
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, modules_to_save=["classifier"]))

    @staticmethod
    def save(model, folder):
        state = {key: x.full_tensor() if hasattr(x, "full_tensor") else x for key, x in model.state_dict().items()}
        model.save_pretrained(
            folder, state_dict=state, is_main_process=not dist.is_initialized() or not dist.get_rank()
        )

    @staticmethod
    def merge(model):
        model.merge_adapter()

    @staticmethod
    def eject(model):
        model.base_model.disable_adapter_layers()


LIBRARIES = {"ours": Ours, "guarded": Guarded, "PEFT": Peft}


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.03, momentum=0.9)


def loss(model, rows=slice(None)):
    return torch.nn.functional.cross_entropy(model(IMAGES[rows]).logits.float(), LABELS[rows])


def steps(model, folder, resume, rows=slice(None)):
    optimizer = sgd(model)
    if resume:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    for step in range(STEPS // 2 * resume, STEPS):
        if step == STEPS // 2 and not resume:
            dcp.save(
                dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
            )
        # Two passes before one backward pass, as in contrastive training.
        ((loss(model, rows) + loss(model, rows)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()


def plain_loop(model, library, folder, resume):
    steps(model := library.adapt(model, [IMAGES], resume), folder, resume)
    return model


def trainer(model, library, folder, resume):
    model = library.adapt(model, [IMAGES], resume)
    options = {"max_grad_norm": 0, "lr_scheduler_type": "constant", "remove_unused_columns": False}
    arguments = TrainingArguments(folder, max_steps=STEPS, save_steps=STEPS // 2, use_cpu=True, report_to=[], **options)
    rows = [{"pixel_values": x, "labels": y} for x, y in zip(IMAGES, LABELS, strict=True)]
    run = Trainer(model, arguments, train_dataset=rows, optimizers=(sgd(model), None))
    run.train(str(folder / f"checkpoint-{STEPS // 2}") if resume else None)
    return model


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, *_):
        return loss(self.model)

    def configure_optimizers(self):
        return sgd(self)


def lightning_trainer(model, library, folder, resume):
    task = Task(library.adapt(model, [IMAGES], resume)).train()
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    run = lightning.Trainer(accelerator="cpu", max_epochs=STEPS, callbacks=[saving], **quiet)
    run.fit(task, [0], ckpt_path=folder / f"epoch={STEPS // 2 - 1}.ckpt" if resume else None)
    return task.model


def mine():
    return slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)


def ddp(model, library, folder, resume):
    steps(DistributedDataParallel(model := library.adapt(model, [IMAGES], resume)), folder, resume, mine())
    return model


def shard(model):
    for block in [module for module in model.modules() if type(module).__name__ == "ViTLayer"]:
        fully_shard(block)
    return fully_shard(model)


def fsdp2(model, library, folder, resume):
    steps(model := shard(library.adapt(model, [IMAGES], resume)), folder, resume, mine())
    return model


def fsdp2_from_the_start(model, library, folder, resume):
    """The ranks calibrate the sharded model on unequal numbers of batches."""
    batches = list(IMAGES[:3].split(1)) if dist.get_rank() else [IMAGES[3:]]
    steps(model := library.adapt(shard(model), batches, resume), folder, resume, mine())
    return model


ALONE = {"loop": plain_loop, "Trainer": trainer, "Lightning": lightning_trainer}
TOGETHER = {"DDP": ddp, "FSDP2": fsdp2, "FSDP2 from the start": fsdp2_from_the_start}


def operations(stack, name, dtype, base, folder):
    """The outputs after each operation, and the operations that were refused."""
    library, run = LIBRARIES[name], (ALONE | TOGETHER)[stack]
    model, resumed = (run(original(base, dtype), library, folder / "run", resume).eval() for resume in (False, True))
    found, refused = {"train": outputs(model, IMAGES), "resume": outputs(resumed, IMAGES)}, set()
    library.save(resumed, folder / "adapter")
    if dist.is_initialized():
        dist.barrier()
    found["save"] = outputs(resumed, IMAGES)
    for reader, each in (("ours", Ours), ("PEFT", Peft)):
        found[f"load in {reader}"] = outputs(each.load(original(base, dtype), folder / "adapter"), IMAGES)
    for operation, each in (("merge", model), ("eject", resumed)):
        if name == "PEFT" and "FSDP2" in stack:
            continue
        try:
            getattr(library, operation)(each)
        except ValueError:
            refused.add(operation)
        found[operation] = outputs(each, IMAGES)
    return found, refused

"""int8 frozen weights on a CPU: the op, ViT-B/16's forward pass, and its training step, each beside its peers."""

import copy
import importlib.util
import os
import warnings

import pytest
import torch
import torch.nn.functional as F

import ckpd_fast as ckpd
from bench import workloads
from bench.harness import Peer
from ckpd_fast import ops
from ckpd_fast.runtime import autocast, has_fast_bf16

RANK = 16


@pytest.fixture(autouse=True)
def _on_a_cpu(device):
    if device.type != "cpu":
        pytest.skip("a GPU applies these weights in bf16")


def distance(found, exact):
    """1 − the mean cosine of the rows."""
    return 1 - float(F.cosine_similarity(found.double(), exact.double()).mean())


def fbgemm(weight, bias):
    """PyTorch's dynamic int8 layer, with the 7-bit inputs that keep it from saturating on AVX2."""
    layer = []

    def run(x):
        if not layer:
            with warnings.catch_warnings(action="ignore"):
                scales, zeros = weight.abs().amax(1).double() / 127, torch.zeros(len(weight), dtype=torch.int64)
                rounded = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
            layer.append(torch.ops.quantized.linear_prepack(rounded, bias))
        return torch.ops.quantized.linear_dynamic(x, layer[0], True)

    return run


@pytest.mark.parametrize("shape", [(1040, 384, 1536), (1040, 1536, 384), (1040, 768, 3072), (16, 768, 3072)], ids=str)
def test_op(compare, shape):
    tokens, d_in, d_out = shape
    x, weight, bias = torch.randn(tokens, d_in), torch.randn(d_out, d_in), torch.randn(d_out)
    exact, library = F.linear(x.double(), weight.double(), bias.double()), fbgemm(weight, bias)
    compare(
        f"Layer: {tokens} tokens, {d_in} → {d_out}",
        ours=torch.no_grad()(lambda: ops.int8_linear(x, weight, bias)),
        error=lambda y: (y - exact).norm() / exact.norm(),
        tolerance=1.5e-2,
        peers={
            "PyTorch in fp32": Peer(lambda: F.linear(x, weight, bias), "int8 op" if tokens > 16 else None),
            "FBGEMM in int8": Peer(lambda: library(x), "int8 op library" if tokens > 16 else None),
        },
    )


@pytest.fixture
def vit(quick):
    """The model, images to time, and other images to calibrate on."""
    model = workloads.vit_b(not quick, 1 if quick else 12)
    seen, images = (workloads.textures if quick else workloads.photographs)(6 if quick else 16).chunk(2)
    return model, images, seen


def export(model, images):
    exported = torch.onnx.export(model, (images,), input_names=["images"], opset_version=20, verbose=False).model_proto
    del exported.graph.value_info[:]  # ONNX Runtime's shape inference disagrees with the exporter's
    return exported


def openvino(exported, images, seen, folder):
    """OpenVINO after NNCF's post-training quantization for transformers, which calibrates on the images that we do."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    ov, nncf, onnx = map(importlib.import_module, ("openvino", "nncf", "onnx"))
    onnx.save(exported, path := folder / "exact.onnx")
    rounded = nncf.quantize(
        ov.Core().read_model(path), nncf.Dataset([seen.numpy()]), model_type=nncf.ModelType.TRANSFORMER, subset_size=1
    )
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
    compiled = ov.Core().compile_model(rounded, "CPU", settings)
    return lambda: torch.from_numpy(compiled(images.numpy())[0])


def onnx_sessions(exported, images, folder):
    """ONNX Runtime's dynamic quantization by channel, with 8-bit weights and with the 7 that it advises on AVX2."""
    runtime, quantization = (pytest.importorskip(name) for name in ("onnxruntime", "onnxruntime.quantization"))
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls, the cores are the others'
    for bits in (8, 7):
        settings = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": bits == 7}
        quantization.quantize_dynamic(copy.deepcopy(exported), path := folder / f"{bits}.onnx", **settings)
        session = runtime.InferenceSession(path, options)
        yield bits, lambda session=session: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


@torch.no_grad()
def test_forward(compare, figure, vit, device, quick, tmp_path):
    model, images, seen = vit
    ckpd.patch(ours := copy.deepcopy(model), [seen])
    exact = model(images)
    peers = {"PyTorch in fp32": Peer(lambda: model(images), "int8 forward")}
    if has_fast_bf16(device):
        halved = copy.deepcopy(model).bfloat16()
        peers["PyTorch in bf16"] = Peer(lambda: halved(images.bfloat16()), "int8 forward")
    figure("Mean cosine of ViT-B's features with fp32: ours", 1 - distance(ours(images), exact), "")
    exported, rounded = None if quick else export(model, images), {}
    if os.environ.get("ONEDNN_MAX_CPU_ISA"):
        peers["ONNX Runtime"] = "it cannot be held to an instruction set"
    elif exported:
        for bits, run in onnx_sessions(exported, images, tmp_path):
            rounded[f"ONNX Runtime, {bits}-bit weights"] = Peer(run, "int8 forward onnx")
    if not all(map(importlib.util.find_spec, ("openvino", "nncf"))):
        peers["OpenVINO in int8"] = "openvino and nncf are not installed"
    elif exported:
        rounded["OpenVINO in int8"] = Peer(openvino(exported, images, seen, tmp_path), "int8 forward openvino")
    for name, peer in rounded.items():
        figure(f"Mean cosine of ViT-B's features with fp32: {name}", 1 - distance(peer.run(), exact), "")
    peers |= rounded
    compare(
        f"Forward pass of ViT-B/16, {len(model.blocks)} blocks, {len(images)} images",
        ours=lambda: ours(images),
        error=lambda features: distance(features, exact),
        tolerance=1e-2,
        peers=peers,
    )


def test_training_step(compare, vit, device):
    peft = pytest.importorskip("peft")
    model, images, seen = vit
    stats, exact = ckpd.calibrate(model, [seen]), copy.deepcopy(model)
    ckpd.inject(exact, ckpd.decompose(exact, stats, RANK, None, method="lora"), train=[])
    ckpd.patch(ours := copy.deepcopy(exact), [seen])
    lora = peft.inject_adapter_in_model(peft.LoraConfig(r=RANK, target_modules=stats.layers), model)
    target = torch.randn(len(images), 768)

    def stepper(net, precision="fp32"):
        trained = [p for p in net.parameters() if p.requires_grad]
        # At a rate of 0 every call does the same work from the same weights.
        optimizer = torch.optim.AdamW(trained, lr=0, fused=True)

        def step():
            optimizer.zero_grad()
            with autocast(precision, device):
                F.mse_loss(net(images).float(), target).backward()
            optimizer.step()
            return torch.cat([p.grad.flatten() for p in trained])[None]

        return step

    expected = stepper(exact)()
    peers = {"PEFT LoRA in fp32": Peer(stepper(lora), "int8 step")}
    if has_fast_bf16(device):
        peers["PEFT LoRA in bf16"] = Peer(stepper(lora, "bf16"), "int8 step")
    compare(
        f"Training step of ViT-B/16, {len(model.blocks)} blocks, {len(images)} images, rank {RANK} in every layer",
        ours=stepper(ours),
        error=lambda gradient: distance(gradient, expected),
        tolerance=5e-2,
        peers=peers,
    )

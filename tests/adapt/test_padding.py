"""Padded batches give the statistics of their sequences alone, or an error that points to `mask=`."""

import pytest
import torch
from torch import nn

import ckpd_fast as ckpd
from tests.adapt.oracle import covariance, distance, language_model

LENGTHS = (5, 2, 3)
KEEP = torch.arange(5) < torch.tensor(LENGTHS)[:, None]
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}


def assert_same(found, expected):
    assert (found.layers, found.images) == (expected.layers, expected.images)
    for field in ("covariance", "cross"):
        for name, tensor in getattr(expected, field).items():
            assert distance(getattr(found, field)[name], tensor.double()) < 1e-4, name


@pytest.mark.parametrize("scaling", ["paper", "max"])
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_src_key_padding_mask(batch_first, additive, scaling):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 24, batch_first=batch_first), 2, None, batch_first)
    x, axis = torch.randn(3, 5, 8), int(not batch_first)
    mask = torch.zeros(3, 5).masked_fill(~KEEP, -torch.inf) if additive else ~KEEP
    alone = [row[None, :length].movedim(0, axis) for row, length in zip(x, LENGTHS, strict=True)]
    padded = [{"src": x.movedim(0, axis), "src_key_padding_mask": mask}]
    assert_same(*(ckpd.calibrate(model, b, batch_dim=axis, scaling=scaling) for b in (padded, alone)))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_tuple_is_refused_until_forward_and_mask_say_what_it_holds(kind):
    model, ids = language_model(kind)
    ids = ids[:3, :5]
    expected = ckpd.calibrate(model, [row[None, :length] for row, length in zip(ids, LENGTHS, strict=True)])
    assert_same(ckpd.calibrate(model, [{"input_ids": ids, "attention_mask": KEEP.long()}]), expected)
    with pytest.raises(ValueError, match="mask="):
        ckpd.calibrate(model, [(ids, KEEP.long())])
    batch = {"inputs": {"input_ids": ids, "attention_mask": KEEP}, "keep": KEEP, "text": ["a", "b", "c"]}
    options = {"forward": lambda model, batch: model(**batch["inputs"]), "mask": lambda batch: batch["keep"]}
    assert_same(ckpd.calibrate(model, [batch], **options), expected)
    with pytest.raises(ValueError, match="mask: its shape"):
        ckpd.calibrate(model, [batch], **options | {"mask": lambda batch: KEEP[:, :4]})


def t5_batches(width, lengths):
    source, target = torch.randint(1, 30, (3, 5)), torch.randint(1, 30, (3, width))
    keep = torch.arange(width) < torch.tensor(lengths)[:, None]
    rows = zip(source, target, LENGTHS, lengths, strict=True)
    alone = [{"input_ids": s[None, :m], "decoder_input_ids": t[None, :n]} for s, t, m, n in rows]
    padded = {"input_ids": source, "attention_mask": KEEP.long(), "decoder_input_ids": target}
    return padded | ({} if keep.all() else {"decoder_attention_mask": keep.long()}), alone, keep


@pytest.mark.parametrize(("width", "lengths"), [(4, (4, 4, 4)), (4, (1, 4, 2)), (5, (5, 5, 5)), (5, (1, 5, 4))])
def test_each_of_t5s_sequences_keeps_its_own_mask(width, lengths):
    from transformers import T5Config, T5Model

    model = T5Model(T5Config(vocab_size=30, d_model=8, d_kv=4, d_ff=24, num_layers=1, num_heads=2))
    padded, alone, keep = t5_batches(width, lengths)
    options = {}
    if width == 5:
        with pytest.raises(ValueError, match="mask="):
            ckpd.calibrate(model, [padded])
        options["mask"] = lambda _: {"encoder.*": KEEP, "*.EncDecAttention.[kv]": KEEP, "decoder.*": keep}
    assert_same(ckpd.calibrate(model, [padded], **options), ckpd.calibrate(model, alone))


class Applies(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.child, self.other, self.product = nn.Linear(6, 6), nn.Linear(6, 6), product

    def forward(self, x):
        return self.other(self.product(self.child.weight, x))


@pytest.mark.parametrize(
    "product",
    [lambda w, x: (w @ x.T).T, lambda w, x: (w @ x[..., None])[..., 0], lambda w, x: torch.stack([w.mv(r) for r in x])],
)
def test_a_weight_on_the_left_is_seen(product):
    x = torch.randn(9, 6)
    assert distance(ckpd.calibrate(Applies(product), [x]).covariance["child"], covariance(x, 9)) < 1e-5


@pytest.mark.parametrize("product", [lambda w, x: torch.einsum("oi,bi->bo", w, x), lambda w, x: x @ w.T + x @ w])
def test_a_product_that_cannot_be_followed_is_named(product):
    assert "cannot follow" in ckpd.calibrate(Applies(product), [torch.randn(9, 6)]).skipped["child"]
    with pytest.raises(ValueError, match="layer 'child' cannot be adapted"):
        ckpd.calibrate(Applies(product), [torch.randn(9, 6)], ["child"])


def bert(**options):
    from transformers import BertConfig, BertForSequenceClassification

    return BertForSequenceClassification(BertConfig(vocab_size=30, **SIZES, **options))


@pytest.mark.filterwarnings("error")
def test_a_feed_forward_in_chunks_leaves_padding_out_and_a_pooler_is_not_warned_of():
    model, ids = bert(chunk_size_feed_forward=1), torch.randint(1, 30, (3, 5))
    alone = ckpd.calibrate(model, [row[None, :length] for row, length in zip(ids, LENGTHS, strict=True)])
    assert_same(ckpd.calibrate(model, [{"input_ids": ids, "attention_mask": KEEP.long()}]), alone)
    assert model.bert.encoder.layer[0].chunk_size_feed_forward == 1


class Routed(nn.Module):
    """Gives some of its tokens to two layers, as a mixture of experts does."""

    def __init__(self):
        super().__init__()
        self.shared, self.gate, self.up = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x, attention_mask):
        chosen = self.shared(x).flatten(0, 1)[:7]
        return self.gate(chosen) * self.up(chosen)


def test_layers_that_no_mask_fits_are_refused():
    model, batch = Routed(), {"x": torch.randn(3, 5, 6), "attention_mask": KEEP}
    with pytest.raises(ValueError, match=r"no padding mask fits the input of 'gate', 'up', so.*mask="):
        ckpd.calibrate(model, [batch])
    ckpd.calibrate(model, [batch | {"attention_mask": torch.ones(3, 5)}])
    ckpd.calibrate(model, [batch], mask=lambda _: {"shared": KEEP, "*": None})


def test_switchs_experts_and_wav2vec2s_frames_are_refused():
    import transformers

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "num_sparse_encoder_layers": 1}
    switch = transformers.SwitchTransformersConfig(vocab_size=30, num_experts=2, **sizes)
    with pytest.raises(ValueError, match=r"experts\.expert_\d\.wi.*mask="):
        batch = {"input_ids": torch.randint(1, 30, (3, 5)), "attention_mask": KEEP.long()}
        ckpd.calibrate(transformers.SwitchTransformersEncoderModel(switch), [batch])
    convolutions = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embedding_groups": 2}
    with pytest.raises(ValueError, match="mask="):
        batch = {"input_values": torch.randn(3, 40), "attention_mask": KEEP.repeat_interleave(8, 1).long()}
        ckpd.calibrate(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**SIZES, **convolutions)), [batch])


def test_longformers_turned_sequences_keep_their_mask():
    from transformers import LongformerConfig, LongformerModel

    model = LongformerModel(LongformerConfig(vocab_size=30, attention_window=4, **SIZES))
    ids, keep = torch.randint(3, 30, (2, 8)), torch.arange(8) < torch.tensor([[8], [4]])
    alone = ckpd.calibrate(model, [ids[:1], ids[1:, :4]])
    assert_same(ckpd.calibrate(model, [{"input_ids": ids, "attention_mask": keep.long()}]), alone)


@pytest.mark.parametrize("form", [lambda ids: ids, lambda ids: {"input_ids": ids}, lambda ids: (ids, torch.zeros(3))])
def test_ids_that_are_padded_without_a_mask(form):
    ids = torch.randint(1, 30, (3, 5)) * KEEP
    alone = [row[None, :length] for row, length in zip(ids, LENGTHS, strict=True)]
    assert_same(ckpd.calibrate(model := bert(), [form(ids)]), ckpd.calibrate(model, alone))
    own = nn.Sequential(nn.Embedding(30, 8, padding_idx=0), nn.Linear(8, 8), nn.Linear(8, 8))
    assert_same(ckpd.calibrate(own, [ids]), ckpd.calibrate(own, alone))


def test_one_closing_token_that_is_also_the_padding_counts():
    model, ids = bert(eos_token_id=0), torch.randint(1, 30, (3, 5)).index_fill(1, torch.tensor([4]), 0)
    assert_same(ckpd.calibrate(model, [ids]), ckpd.calibrate(model, [ids], mask=lambda _: None))


class Keywords(nn.Linear):
    def forward(self, x, **_):
        return super().forward(x)


@pytest.mark.parametrize(
    "given",
    [
        {"mask": KEEP},
        {"padding": ~KEEP},
        {"attn_mask": KEEP.float().log()},
        {"attention_mask": KEEP[:, None, :, None] & KEEP[:, None, None]},
        {"lengths": torch.tensor(LENGTHS)},
    ],
    ids=lambda given: next(iter(given)),
)
def test_padding_under_a_name_that_is_not_understood_is_refused(given):
    model, batch = Keywords(6, 6), {"x": torch.randn(3, 5, 6)}
    with pytest.raises(ValueError, match="mask="):
        ckpd.calibrate(model, [batch | given])
    found = ckpd.calibrate(model, [batch | given], mask=lambda _: KEEP).covariance[""]
    assert distance(found, covariance(batch["x"][KEEP], 3)) < 1e-5
    assert ckpd.calibrate(model, [batch | {key: torch.ones_like(x) for key, x in given.items()}]).rows[""] == 15


def test_an_image_tower_beside_padded_text():
    from transformers import CLIPConfig, CLIPModel

    text, vision = SIZES | {"vocab_size": 30}, SIZES | {"image_size": 12, "patch_size": 4}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=8))
    batch = {
        "input_ids": torch.randint(3, 30, (3, 5)),
        "attention_mask": KEEP,
        "pixel_values": torch.randn(3, 3, 12, 12),
    }
    rows = ckpd.calibrate(model, [batch]).rows
    assert [rows[f"{tower}_model.encoder.layers.0.mlp.fc1"] for tower in ("text", "vision")] == [sum(LENGTHS), 30]

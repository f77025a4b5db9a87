"""Tiny models of many families, as their libraries build them. None draws random numbers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import diffusers
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

ROWS = 5
VOCABULARY = 32
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {**LAYERS, "vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}


class Case(NamedTuple):
    model: nn.Module
    draw: Callable
    """Returns a global batch."""
    loss: Callable


CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


def tokens():
    return torch.randint(3, VOCABULARY, (ROWS, 6))


def normal(*shape):
    return torch.randn(ROWS, *shape)


def classes():
    return torch.randint(3, (ROWS,))


def own_loss(model, batch):
    return model(**batch).loss


def regression(model, batch):
    output = model(**{key: value for key, value in batch.items() if key != "target"})
    return F.mse_loss(output if torch.is_tensor(output) else output[0], batch["target"])


def language(model):
    return Case(model, lambda: {"input_ids": tokens(), "labels": tokens()}, own_loss)


def vision(model):
    return Case(model, lambda: {"pixel_values": normal(3, 16, 16), "labels": classes()}, own_loss)


def sequences(model):
    return Case(model, lambda: {"input": normal(6, 8), "target": normal(6, 8)}, regression)


@case
def llama():
    return language(tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT, num_key_value_heads=1)))


@case
def mixtral():
    config = tf.MixtralConfig(
        **TEXT, num_key_value_heads=1, num_local_experts=4, output_router_logits=True
    )
    return language(tf.MixtralForCausalLM(config))


@case
def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(**sizes, vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0)
    return language(tf.T5ForConditionalGeneration(config))


@case
def bert():
    config = tf.BertConfig(**TEXT, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return language(tf.BertForMaskedLM(config))


@case
def mamba():
    config = tf.MambaConfig(
        vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=2, state_size=4
    )
    return language(tf.MambaForCausalLM(config))


@case
def vit():
    config = tf.ViTConfig(**LAYERS, image_size=16, patch_size=8, num_labels=3)
    return vision(tf.ViTForImageClassification(config))


@case
def swin():
    sizes = {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2}
    config = tf.SwinConfig(**sizes, image_size=16, drop_path_rate=0.0, num_labels=3)
    return vision(tf.SwinForImageClassification(config))


@case
def resnet():
    config = tf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3
    )
    return vision(tf.ResNetForImageClassification(config))


@case
def clip():
    images = {**LAYERS, "image_size": 16, "patch_size": 8}
    config = tf.CLIPConfig(text_config=TEXT, vision_config=images, projection_dim=8)
    return Case(
        tf.CLIPModel(config),
        lambda: {"input_ids": tokens(), "pixel_values": normal(3, 16, 16)},
        lambda model, batch: model(**batch, return_loss=True).loss,
    )


@case
def llava():
    """Writes image features into the token embeddings."""
    config = tf.LlavaConfig(
        text_config=tf.LlamaConfig(**TEXT),
        vision_config=tf.CLIPVisionConfig(**LAYERS, image_size=16, patch_size=8),
        image_token_index=0,
    )

    def draw():
        ids = F.pad(tokens(), (4, 0))
        return {"input_ids": ids, "labels": ids, "pixel_values": normal(3, 16, 16)}

    return Case(tf.LlavaForConditionalGeneration(config), draw, own_loss)


@case
def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    config = tf.WhisperConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **{f"{key}_token_id": 1 for key in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=VOCABULARY,
        d_model=16,
        num_mel_bins=4,
        max_source_positions=5,
        begin_suppress_tokens=None,
    )
    model = tf.WhisperForConditionalGeneration(config)
    return Case(model, lambda: {"input_features": normal(4, 10), "labels": tokens()}, own_loss)


@case
def wav2vec2():
    """Has weight norm and a CTC loss."""
    config = tf.Wav2Vec2Config(
        **TEXT,
        **{f"{key}_dropout": 0.0 for key in ("hidden", "activation", "attention", "final")},
        conv_dim=(8, 8),
        conv_stride=(2, 2),
        conv_kernel=(4, 4),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        layerdrop=0.0,
        apply_spec_augment=False,
        ctc_loss_reduction="mean",
    )
    model = tf.Wav2Vec2ForCTC(config)
    return Case(model, lambda: {"input_values": normal(64), "labels": tokens()}, own_loss)


@case
def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )

    def draw():
        text = {"encoder_hidden_states": normal(3, 8), "pooled_projections": normal(8)}
        image = {"hidden_states": normal(4, 4), "target": normal(4, 4)}
        return {**text, **image, "timestep": torch.rand(ROWS)}

    def loss(model, batch):
        positions = {"img_ids": torch.arange(12.0).view(4, 3), "txt_ids": torch.zeros(3, 3)}
        return regression(model, batch | positions)

    return Case(model, draw, loss)


@case
def unet():
    model = diffusers.UNet2DModel(
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        time_embedding_type="fourier",
    )

    def draw():
        return {"sample": normal(3, 4, 4), "timestep": 1.0 + classes(), "target": normal(3, 4, 4)}

    return Case(model, draw, regression)


@case
def vq_model():
    def loss(model, batch):
        output = model(**batch)
        return F.mse_loss(output.sample, batch["sample"]) + output.commit_loss

    model = diffusers.VQModel(block_out_channels=(8,), norm_num_groups=2, num_vq_embeddings=4)
    return Case(model, lambda: {"sample": normal(3, 4, 4)}, loss)


@case
def lstm():
    return sequences(nn.LSTM(8, 4, num_layers=2, batch_first=True, bidirectional=True))


@case
def gru():
    return sequences(nn.GRU(8, 8, batch_first=True))


@case
def transformer():
    return Case(
        nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True),
        lambda: {"src": normal(4, 8), "tgt": normal(6, 8), "target": normal(6, 8)},
        regression,
    )


def reparametrized(wrap):
    return sequences(nn.Sequential(wrap(nn.Linear(8, 12)), nn.Tanh(), wrap(nn.Linear(12, 8))))


CASES["spectral_norm"] = partial(reparametrized, parametrizations.spectral_norm)
CASES["spectral_norm_hook"] = partial(reparametrized, nn.utils.spectral_norm)
CASES["orthogonal"] = partial(reparametrized, parametrizations.orthogonal)


@case
def sparse_embedding():
    model = nn.Sequential(nn.Embedding(VOCABULARY, 8, sparse=True), nn.Linear(8, 8))
    return Case(model, lambda: {"input": tokens(), "target": normal(6, 8)}, regression)


class Flow(nn.Module):
    """A Glow layer. Its matrices meet operators that autocast does not cast."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.linalg.qr(torch.randn(8, 8)).Q.contiguous())
        self.gate = nn.Parameter(torch.rand(6, 8))

    def forward(self, input):
        mixed = torch.lerp(input, input.roll(1, -1), self.gate) @ self.mix
        return mixed - torch.linalg.slogdet(self.mix).logabsdet


@case
def flow():
    return sequences(Flow())


class Checkpointed(nn.Module):
    """The middle block runs twice, so reentrant checkpointing delivers its gradient twice."""

    def __init__(self, reentrant):
        super().__init__()
        self.first, self.middle = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        self.reentrant = reentrant

    def forward(self, input):
        hidden = self.first(input)
        for _ in range(2):
            hidden = checkpoint(self.middle, hidden, use_reentrant=self.reentrant)
        return hidden


def switched_on(build, switch, *args):
    built = build()
    getattr(built.model, switch)(*args)
    return built


CHECKPOINTED = {"unet_checkpointed": partial(switched_on, unet, "enable_gradient_checkpointing")}
for mode, reentrant in {"checkpointed": False, "reentrant": True}.items():
    CHECKPOINTED[f"torch_{mode}"] = lambda reentrant=reentrant: sequences(Checkpointed(reentrant))
    CHECKPOINTED[f"llama_{mode}"] = partial(
        switched_on, llama, "gradient_checkpointing_enable", {"use_reentrant": reentrant}
    )
CASES |= CHECKPOINTED


def build(name):
    torch.manual_seed(0)
    return CASES[name]()

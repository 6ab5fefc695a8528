"""Tiny models that plain training serves, and that break what a strategy might assume."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import cross_entropy, ctc_loss
from torch.nn.utils.rnn import pack_padded_sequence

SIZE = 4
LENGTHS = torch.tensor([6, 5, 3, 2])


def rows_of(batch):
    if isinstance(batch, dict):
        return [{name: part[i : i + 1] for name, part in batch.items()} for i in range(SIZE)]
    return [tuple(part[i : i + 1] for part in batch) for i in range(SIZE)]


@dataclasses.dataclass
class Case:
    make_model: Callable
    make_batch: Callable
    options: dict = dataclasses.field(default_factory=dict)  # `forward` and `loss`
    is_kept_whole: bool = True

    def output(self, model, batch):
        if "forward" in self.options:
            return self.options["forward"](model, batch)
        return model(**batch) if isinstance(batch, dict) else model(*batch[:-1])

    def logits(self, model, batch):
        return getattr(output := self.output(model, batch), "logits", output)

    def loss(self, model, batch):
        output = self.output(model, batch)
        if "loss" in self.options:
            return self.options["loss"](output, batch)
        return output.loss if isinstance(batch, dict) else cross_entropy(output, batch[-1])


def perceptron():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))


def labels():
    return torch.randint(3, (SIZE,))


def vectors():
    return torch.randn(SIZE, 3), labels()


def sequences():
    return torch.randn(SIZE, 6, 3), labels()


class Detector(nn.Module):
    """As torchvision's do, it returns its losses while it trains, and else its detections."""

    def __init__(self):
        super().__init__()
        self.features, self.boxes = nn.Conv2d(3, 5, 3), nn.Linear(5, 4)

    def forward(self, images, targets):
        found = [self.boxes(self.features(image).mean((1, 2))) for image in images]
        if not self.training:
            return [{"boxes": box[None]} for box in found]
        errors = [box - target["boxes"] for box, target in zip(found, targets, strict=True)]
        return {"boxes": torch.cat(errors).square().mean()}


def photos():
    images = [torch.randn(3, 4 + index, 5) for index in range(SIZE)]
    return images, [{"boxes": torch.rand(int(count) + 1, 4)} for count in labels()]


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.head = nn.Linear(3, 5), nn.Linear(5, 3)

    def forward(self, nodes, edges, graph_of_node):
        states = self.message(nodes).tanh()
        states = states.index_add(0, edges[1], states[edges[0]])
        pooled = states.new_zeros(int(graph_of_node.max()) + 1, 5)
        return self.head(pooled.index_add(0, graph_of_node, states))


def graphs():
    edges = torch.tensor([[0, 1, 3, 5, 7, 8], [1, 2, 4, 6, 8, 7]])
    return torch.randn(9, 3), edges, torch.tensor([0, 0, 0, 1, 1, 2, 2, 3, 3]), labels()


@dataclasses.dataclass
class GraphBatch:
    """As a graph library's loader gives."""

    parts: tuple

    def to(self, device):
        return GraphBatch(tuple(part.to(device) for part in self.parts))

    def __len__(self):
        return SIZE


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(3, 5, batch_first=True), nn.Linear(5, 3)


class Transcriber(Recurrent):
    def forward(self, x):
        return self.head(self.rnn(x)[0]).log_softmax(-1).transpose(0, 1)


def speech():
    return torch.randn(SIZE, 6, 3), torch.randint(1, 3, (6,)), torch.tensor([2, 1, 2, 1])


def connectionist(output, batch):
    return ctc_loss(output, batch[1], torch.full((SIZE,), 6), batch[2])


class SortedOnly(Recurrent):
    def forward(self, x, lengths):
        return self.head(self.rnn(pack_padded_sequence(x, lengths, batch_first=True))[1][0])


class Prepacked(Recurrent):
    def forward(self, packed):
        return self.head(self.rnn(packed)[1][0])


class Stateful(Recurrent):
    state = None

    def forward(self, x):
        fits = self.state is not None and self.state.shape[1] == len(x)
        outputs, state = self.rnn(x, self.state if fits else None)
        self.state = state.detach()
        return self.head(outputs[:, -1])


class Packed(nn.Module):
    """As bitsandbytes' layers do on some processors, it repacks its weights in eval mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("qweight", torch.randint(-4, 5, (3, 3), dtype=torch.int8))

    def forward(self, x):
        assert self.training
        return x @ self.qweight.float() / 4


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Linear(2, 5, dtype=torch.complex64), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.mix(torch.fft.rfft(x)).abs())


class Rescaling(nn.Sequential):
    def forward(self, x):
        x /= 3
        return super().forward(x)


def wav2vec2():
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"conv_dim": (4,), "conv_stride": (4,), "conv_kernel": (4,), "num_attention_heads": 2}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    chances = "hidden_dropout attention_dropout activation_dropout final_dropout layerdrop"
    none = dict.fromkeys([*chances.split(), "mask_time_prob"], 0.0)
    return Wav2Vec2ForCTC(Wav2Vec2Config(vocab_size=6, ctc_loss_reduction="mean", **sizes, **none))


def recordings():
    text = torch.randint(1, 6, (SIZE, 6)).masked_fill(torch.arange(6) >= LENGTHS[:, None], -100)
    return {"input_values": torch.randn(SIZE, 60), "labels": text}


def detr():
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "num_queries": 3}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2}
    config = DetrConfig(backbone_config=backbone, num_labels=2, dropout=0.0, init_std=0.3, **sizes)
    return DetrForObjectDetection(config)


def scenes():
    objects = [
        {"class_labels": torch.randint(2, (count,)), "boxes": 0.2 + 0.3 * torch.rand(count, 4)}
        for count in (1, 2, 1, 2)
    ]
    return {"pixel_values": torch.randn(SIZE, 3, 16, 16), "labels": objects}


CASES = {
    "detector": Case(
        Detector,
        photos,
        {"forward": lambda model, b: model(*b), "loss": lambda losses, _: sum(losses.values())},
    ),
    "graphs": Case(GraphNetwork, graphs),
    "graph object": Case(
        GraphNetwork,
        lambda: GraphBatch(graphs()),
        {
            "forward": lambda model, batch: model(*batch.parts[:-1]),
            "loss": lambda logits, batch: cross_entropy(logits, batch.parts[-1]),
        },
    ),
    "contrastive": Case(
        perceptron,
        lambda: (torch.randn(SIZE, 3), torch.randn(SIZE, 3)),
        {
            "forward": lambda model, batch: model(batch[0]) @ model(batch[1]).T,
            "loss": lambda scores, _: cross_entropy(scores, torch.arange(len(scores))),
        },
    ),
    "ctc": Case(Transcriber, speech, {"forward": lambda m, b: m(b[0]), "loss": connectionist}),
    "sorted packing": Case(SortedOnly, lambda: (torch.randn(SIZE, 6, 3), LENGTHS, labels())),
    "packed sequence": Case(
        Prepacked, lambda: (pack_padded_sequence(torch.randn(6, SIZE, 3), LENGTHS), labels())
    ),
    "carried state": Case(Stateful, sequences, is_kept_whole=False),
    "packed weights": Case(
        lambda: nn.Sequential(Packed(), *perceptron()), vectors, is_kept_whole=False
    ),
    "complex": Case(Spectral, vectors, is_kept_whole=False),
    "input in place": Case(lambda: Rescaling(*perceptron()), vectors, is_kept_whole=False),
    "torchscript": Case(lambda: torch.jit.script(perceptron()), vectors, is_kept_whole=False),
    "wav2vec2": Case(wav2vec2, recordings),
    "detr": Case(detr, scenes),
}

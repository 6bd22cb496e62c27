"""A tensor- and pipeline-parallel forward pass over loaded shards, for Llama and GPT-2.

`logits` and `generate` are meant for `model.run(..., process_group=True)`. They compute on the shard's own
memory, on the CPU or a GPU. This shows how the slices fit together; it is not a fast inference engine.
"""

import sys

import cloudpickle
import torch
import torch.distributed as dist
import torch.nn.functional as F

# Workers need no copy of this file: its code travels with the call.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Stage:
    """One rank's share of a decoder, with the keys and values of the tokens that it has seen."""

    def __init__(self, shard):
        self.config, self.groups = shard.config, shard.groups
        self.weights = {self.short(name): tensor for name, tensor in shard.to_torch().items()}
        self.slices = {self.short(piece.name): piece for piece in shard.slices}
        self.layers = sorted({int(n.split(".")[1]) for n in self.weights if n.startswith(self.LAYERS)})
        _, self.stage, _ = shard.coordinates
        self.is_last = self.stage == shard.layout.pp - 1
        self.like = next(t for n, t in self.weights.items() if n.endswith(".weight"))
        # gloo sends from host memory only.
        self.wire = self.like.device if self.groups.backend == "nccl" else torch.device("cpu")
        self.cache, self.seen = {}, 0

    @property
    def pipeline(self):
        """By torch's numbers, which in a replica's own call begin with that replica."""
        return dist.get_process_group_ranks(self.groups.pipeline)

    @staticmethod
    def short(name):
        return name.removeprefix("model.").removeprefix("transformer.")

    def forward(self, tokens, keep=None):
        """On the last stage, the logits of these next tokens, or of the last `keep`. Elsewhere None."""
        positions = torch.arange(self.seen, self.seen + len(tokens), device=self.like.device)
        self.seen += len(tokens)
        if self.stage == 0:
            x = self.embed(torch.tensor(tokens, device=self.like.device), positions)
        else:
            x = self.like.new_empty(len(tokens), self.width, device=self.wire)
            dist.recv(x, self.pipeline[self.stage - 1], group=self.groups.pipeline)
            x = x.to(self.like.device)
        for layer in self.layers:
            x = self.block(f"{self.LAYERS}{layer}.", x, positions)
        if not self.is_last:
            dist.send(x.to(self.wire), self.pipeline[self.stage + 1], group=self.groups.pipeline)
            return None
        return self.unembed(self.final_norm(x[-keep:] if keep else x))

    def total(self, partial):
        dist.all_reduce(partial, group=self.groups.tensor)
        return partial

    def vocabulary(self, name):
        """The rows of an embedding that this rank holds, and the first one's token."""
        start, stop = next((part.box[0] for part in self.slices[name].parts), (0, 0))
        return self.weights[name][: stop - start], start

    def look_up(self, tokens):
        rows, first = self.vocabulary(self.EMBEDDING)
        mine = (tokens >= first) & (tokens < first + len(rows))
        x = rows.new_zeros(len(tokens), self.width)
        x[mine] = rows[tokens[mine] - first]
        return self.total(x)

    def unembed(self, x):
        name = "lm_head.weight" if "lm_head.weight" in self.weights else self.EMBEDDING
        rows, first = self.vocabulary(name)
        # The ranks hold unequal runs of the vocabulary; summing them into zeros needs no padding.
        scores = x.new_zeros(len(x), self.slices[name].stored_shape[0])
        scores[:, first : first + len(rows)] = F.linear(x, rows)
        return self.total(scores)

    def project(self, name, x):
        """A column-parallel layer: this rank's share of the outputs."""
        return F.linear(x, self.matrix(name), self.weights.get(f"{name}.bias"))

    def reduce(self, name, x):
        """A row-parallel layer. Its bias is whole on every rank, so it is added after the sum."""
        y = self.total(F.linear(x, self.matrix(name)))
        return y + self.weights.get(f"{name}.bias", 0)

    def heads(self, x):
        return x.unflatten(-1, (-1, self.head_size)).transpose(0, 1)

    def attend(self, layer, q, k, v, positions):
        if layer in self.cache:
            k, v = (torch.cat(pair, dim=1) for pair in zip(self.cache[layer], (k, v), strict=True))
        self.cache[layer] = k, v
        visible = torch.arange(k.shape[1], device=k.device) <= positions[:, None]
        k, v = (t.repeat_interleave(len(q) // len(t), dim=0) for t in (k, v))
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible).transpose(0, 1).flatten(1)

    def require(self, config, **supported):
        for key, value in supported.items():
            if config.get(key, value) != value:
                raise ValueError(f"This forward pass needs {key}={value!r}; the model has {config[key]!r}.")


class Llama(Stage):
    LAYERS, EMBEDDING = "layers.", "embed_tokens.weight"

    def __init__(self, shard):
        super().__init__(shard)
        config = self.config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self.require({**config, **rope}, hidden_act="silu", rope_type="default", type="default")
        self.width = config["hidden_size"]
        self.head_size = config.get("head_dim") or self.width // config["num_attention_heads"]
        steps = torch.arange(0, self.head_size, 2, device=self.like.device) / self.head_size
        self.frequencies = 1.0 / rope.get("rope_theta", config.get("rope_theta", 10000.0)) ** steps

    def matrix(self, name):
        return self.weights[f"{name}.weight"]

    def embed(self, tokens, positions):
        return self.look_up(tokens)

    def norm(self, name, x):
        scaled = F.rms_norm(x.float(), (self.width,), eps=self.config.get("rms_norm_eps", 1e-6))
        return self.matrix(name) * scaled.to(x.dtype)

    def final_norm(self, x):
        return self.norm("norm", x)

    def rotate(self, x, positions):
        angles = positions[:, None] * self.frequencies
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    def block(self, layer, x, positions):
        h = self.norm(f"{layer}input_layernorm", x)
        q, k, v = (self.heads(self.project(f"{layer}self_attn.{part}_proj", h)) for part in "qkv")
        h = self.attend(layer, self.rotate(q, positions), self.rotate(k, positions), v, positions)
        x = x + self.reduce(f"{layer}self_attn.o_proj", h)
        h = self.norm(f"{layer}post_attention_layernorm", x)
        h = F.silu(self.project(f"{layer}mlp.gate_proj", h)) * self.project(f"{layer}mlp.up_proj", h)
        return x + self.reduce(f"{layer}mlp.down_proj", h)


class GPT2(Stage):
    LAYERS, EMBEDDING = "h.", "wte.weight"

    def __init__(self, shard):
        super().__init__(shard)
        self.require(
            self.config,
            activation_function="gelu_new",
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
        )
        self.width = self.config["n_embd"]
        self.head_size = self.width // self.config["n_head"]

    def matrix(self, name):
        return self.weights[f"{name}.weight"].T  # stored as [in, out]

    def embed(self, tokens, positions):
        return self.look_up(tokens) + self.weights["wpe.weight"][positions]

    def norm(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.layer_norm(x, (self.width,), weight, bias, self.config.get("layer_norm_epsilon", 1e-5))

    def final_norm(self, x):
        return self.norm("ln_f", x)

    def block(self, layer, x, positions):
        fused = self.project(f"{layer}attn.c_attn", self.norm(f"{layer}ln_1", x))
        q, k, v = (self.heads(part) for part in fused.chunk(3, dim=-1))
        x = x + self.reduce(f"{layer}attn.c_proj", self.attend(layer, q, k, v, positions))
        h = F.gelu(self.project(f"{layer}mlp.c_fc", self.norm(f"{layer}ln_2", x)), approximate="tanh")
        return x + self.reduce(f"{layer}mlp.c_proj", h)


def stage_of(shard):
    family = shard.config.get("model_type")
    if family not in ("llama", "gpt2"):
        raise ValueError(f"This forward pass knows llama and gpt2, not {family}.")
    return Llama(shard) if family == "llama" else GPT2(shard)


def logits(shard, tokens):
    """On the last stage, a float32 array of [token, vocabulary] logits. Elsewhere None."""
    with torch.inference_mode():
        scores = stage_of(shard).forward(tokens)
    return None if scores is None else scores.float().cpu().numpy()


def generate(shard, prompt, max_new_tokens, stop=()):
    """The greedy continuation of `prompt`, up to and including a `stop` token. The same on every rank."""
    stage, tokens = stage_of(shard), []
    with torch.inference_mode():
        while len(tokens) < max_new_tokens and not (tokens and tokens[-1] in stop):
            scores = stage.forward(tokens[-1:] or prompt, keep=1)
            token = torch.zeros(1, dtype=torch.long) if scores is None else scores.argmax(-1)
            token = token.to(stage.wire)
            dist.broadcast(token, stage.pipeline[-1], group=shard.groups.pipeline)
            tokens.append(int(token))
    return tokens

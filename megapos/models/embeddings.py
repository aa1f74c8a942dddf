"""The first layer of GPT and BERT."""

from torch import Tensor, nn

from megapos.layers.architecture import Architecture
from megapos.layers.block import hidden_norm
from megapos.layers.embedding import VocabParallelEmbedding
from megapos.layers.init import init_method_normal
from megapos.layers.sinusoid import SinePositionalEmbedding
from megapos.parallel.grid import Group


class Embeddings(nn.Module):
    """The sum of the token, position and token-type embeddings. Only the tokens' table is sharded."""

    def __init__(self, architecture: Architecture, group: Group) -> None:
        super().__init__()
        init = init_method_normal(architecture.init_std)
        self.tokens = VocabParallelEmbedding(
            architecture.vocab_size,
            architecture.hidden,
            group=group,
            init_method=init_method_normal(architecture.embedding_std),
        )
        self.position_offset = architecture.position_offset
        self.positions: nn.Module | None = None
        if architecture.position == "learned":
            self.positions = VocabParallelEmbedding(
                self.position_offset + architecture.max_positions, architecture.hidden, init_method=init
            )
        elif architecture.position == "sinusoid":
            self.positions = SinePositionalEmbedding(
                architecture.max_positions,
                architecture.hidden,
                group=group,
                base=architecture.position_base,
                amplitude=architecture.sinusoid_amplitude,
            )
        self.types = None
        if architecture.token_types:
            self.types = VocabParallelEmbedding(
                architecture.token_types, architecture.hidden, init_method=init
            )
        has_norm = architecture.post_norm or architecture.embedding_norm
        self.norm = hidden_norm(architecture) if has_norm else nn.Identity()

    def forward(self, input_ids: Tensor, positions: Tensor, token_type_ids: Tensor | None) -> Tensor:
        x = self.tokens(input_ids)
        if self.positions is not None:
            x = x + self.positions(positions + self.position_offset if self.position_offset else positions)
        if self.types is not None:
            x = x + self.types(input_ids.new_zeros(1) if token_type_ids is None else token_type_ids)
        elif token_type_ids is not None:
            raise ValueError("token_type_ids were given, but the model has token_types=0")
        return self.norm(x)

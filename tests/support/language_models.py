"""A tiny language model, for the tests of patch() and its loss."""

import torch
import torch.nn.functional as F
from helpers import CalledOperators
from torch import nn

CLASSES = 11
FUSED, ALONE = {"linear_cross_entropy"}, {"cross_entropy"}


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def as_it_is(model, logits):
    return logits


class Model(nn.Module):
    """Has transformers' interface. `after_head` and `criterion` vary what it does."""

    def __init__(self, after_head=as_it_is, criterion=flat_loss):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)
        self.head.weight, self.offset = self.embedding.weight, nn.Parameter(torch.randn(1, CLASSES))
        self.after_head, self.loss_function = after_head, criterion

    def get_output_embeddings(self):
        return self.head

    def forward(self, tokens, labels=None):
        logits = self.after_head(self, self.head(self.embedding(tokens).sin()))
        loss = None if labels is None else self.loss_function(logits, labels)
        return {"loss": loss, "logits": logits}


def step(model, device="cpu"):
    """The outputs and the gradients, and the operators that ran."""
    torch.manual_seed(0)
    tokens = torch.randint(CLASSES - 2, (3, 5), device=device)
    with CalledOperators() as called:
        outputs = model(tokens, tokens.flip(1))
    assert all(type(each) in (torch.Tensor, type(None)) for each in outputs.values())
    leaves = [p for p in model.parameters() if p.requires_grad]
    grads = torch.autograd.grad(outputs["loss"].sum(), leaves, materialize_grads=True)
    return {**outputs, **dict(enumerate(grads))}, called.names


def tokenizer(size=64):
    """Its words are "w0", "w1" and so on. The first ends a text, and pads."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(size)}, "w1")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        eos_token="w0",
        pad_token="w0",
        model_input_names=["input_ids", "attention_mask"],
    )

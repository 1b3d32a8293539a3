"""Tiny checkpoints for the scorers, in the forms that the published ones have."""

import torch
import transformers

from tests import tiny


def save_classifier(folder, encoder, labels, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        names = dict(enumerate(labels))
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            encoder, id2label=names, label2id={name: at for at, name in names.items()}, **options
        )
    model.save_pretrained(folder)
    tiny.tokenizer("bert").save_pretrained(folder)
    return str(folder)


def save_detoxify(path, encoder, named=None):
    """`named` is what the checkpoint calls its encoder, if not by its folder."""
    classes = ["toxic", "insult"]
    folder = save_classifier(path.with_suffix(""), encoder, classes)
    model = transformers.BertForSequenceClassification.from_pretrained(folder)
    arguments = {
        "model_type": named or encoder,
        "model_name": "BertForSequenceClassification",
        "tokenizer_name": "BertTokenizer",
        "num_classes": len(classes),
    }
    config = {"arch": {"args": arguments}, "dataset": {"args": {"classes": classes}}}
    torch.save({"config": config, "state_dict": model.state_dict()}, path)
    return str(path)

"""The span attack and the key attack, which undo the mixing, and the token recovery that follows both."""

from collections.abc import Sequence

import torch
from torch.nn.functional import normalize

from silotune.split.attacks.denoising import likeliest_texts
from silotune.split.attacks.knowledge import Knowledge
from silotune.split.attacks.sip import Inverter

NOTHING = -1
"""In a text, at a position that has no token."""

_SHORTLIST, _STARTING_POSITIONS, _GRADIENT_DIRECTIONS, _READINGS = 24, 8, 16, 6


def recover(knowledge: Knowledge, inverter: Inverter, hidden: torch.Tensor) -> torch.Tensor:
    """Tokens from [texts, positions, width]: read them, take away what that reading's context adds, read again.

    Returns [texts, readings, positions]. Under noise, a second reading leans on the language model.
    """
    even, ids = knowledge.even(hidden), inverter.read(hidden)
    for _ in range(_READINGS):
        context = knowledge.even(knowledge.front(ids)) - knowledge.table[ids]
        context[:, 0] = 0
        again = inverter.read_even(even - context)
        before, ids = ids, ids if torch.equal(again, ids) else better(knowledge, hidden, ids, again)
        if (ids != before).float().mean() < 0.02:
            break
    if not knowledge.job.defence.activation_noise:
        return ids[:, None]
    return torch.stack([ids, likeliest_texts(knowledge, hidden, ids[:, 0])], dim=1)


def with_cut_copies(texts: torch.Tensor, gradients: torch.Tensor | None, public: torch.Tensor) -> torch.Tensor:
    """The texts, and each again without its filling. That begins where the gradient falls to the noise, or with no
    gradient, where the text turns into a passage of the public one."""
    if gradients is None:
        ends = torch.tensor([len(text) - _public_ending(text, public) for text in texts])
    else:
        sizes = gradients.sum(0).norm(dim=1)
        ends = (sizes >= sizes.min() + 0.2 * (sizes.max() - sizes.min())).nonzero()[-1] + 1
    return torch.cat([texts, texts.where(torch.arange(texts.shape[1]) < ends[:, None], NOTHING)])


def _public_ending(text: torch.Tensor, public: torch.Tensor) -> int:
    """How many of the text's last tokens stand together somewhere in the public text."""
    places, count = (public == text[-1]).nonzero()[:, 0], 0
    while len(places) and count < len(text) - 1:
        count += 1
        places = places[public[(places - count) % len(public)] == text[-1 - count]]
    return count


def better(knowledge: Knowledge, hidden: torch.Tensor, ids: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """At each position, the token of the reading that explains the hidden state better."""
    return ids.where(knowledge.agreement(ids, hidden) >= knowledge.agreement(other, hidden), other)


def balancing(knowledge: Knowledge, messages: torch.Tensor) -> torch.Tensor:
    """A matrix that turns messages made with any B into ones whose weights sum to 1, as both attacks assume.

    It is a scaled reflection. So it keeps the span, and applied to the gradients it gives the new messages' key.
    """
    sums, count = knowledge.weight_sums(messages), len(messages)
    mirror = normalize(normalize(sums, dim=0) - count**-0.5, dim=0)
    return (torch.eye(count) - 2 * mirror.outer(mirror)) * count**0.5 / sums.norm()


def span_attack(knowledge: Knowledge, inverter: Inverter, messages: torch.Tensor) -> torch.Tensor:
    """Every source's hidden states, as [sources, positions, width].

    Each source lies in the span of the messages, so testing the vocabulary against that span finds its token at a
    position, and with it a key. The first position is exact; the others serve where it is a shared start token, or
    the client's layers have moved. Each key is then refitted to all positions.

    Noise takes the private source out of the vocabulary's reach, but not the supports. Then it is the only one
    returned: the combination of the messages that holds none of them.
    """
    if len(messages) == 1:
        return _peel(knowledge, inverter, messages) if knowledge.job.defence.mixing == "naive" else messages
    count, even = len(messages), knowledge.even(messages)
    bases = torch.linalg.qr(even.permute(1, 2, 0)).Q.permute(2, 0, 1)
    shortlist = knowledge.likeness(bases).square().sum(0).topk(min(_SHORTLIST, knowledge.size)).indices
    overlaps = torch.einsum("mtd,tcd->tcm", even, knowledge.vectors(shortlist))
    grams = torch.einsum("mtd,ntd->tmn", even, even)
    starts = slice(_STARTING_POSITIONS)
    keys = (overlaps[starts, : 2 * count] @ torch.linalg.pinv(grams[starts], rtol=1e-6)).flatten(0, 1)
    keys = torch.cat([keys, torch.eye(count)])
    for _ in range(6):
        norms = torch.einsum("km,tmn,kn->kt", keys, grams, keys).clamp(min=1e-12).sqrt()
        cosines, choices = (torch.einsum("tcm,km->ktc", overlaps, keys) / norms[..., None]).max(2)
        wanted = overlaps[torch.arange(len(overlaps)), choices] / norms[..., None]
        weighted = torch.einsum("kt,tmn->kmn", norms**-2, grams)
        keys = (torch.linalg.pinv(weighted, rtol=1e-6) @ wanted.sum(1)[..., None])[..., 0]

    chosen: list[int] = []
    noised = bool(knowledge.job.defence.activation_noise)
    for at in cosines.mean(1).argsort(descending=True).tolist():
        if len(chosen) < count - noised and all(
            (choices[at] == choices[other]).float().mean() < 0.6 for other in chosen
        ):
            chosen.append(at)
    # With the tokens known, context is known too, and the fit becomes exact.
    keys = keys[chosen]
    for _ in range(_READINGS):
        targets = knowledge.even(knowledge.front(inverter.read(unmix(keys, messages))))
        before, keys = (
            keys,
            torch.linalg.lstsq(even.flatten(1).T.double(), targets.flatten(1).T.double()).solution.T.float(),
        )
        if torch.cosine_similarity(keys, before).min() > 0.999:
            break
    if noised and even.shape[1] > 2:
        # Less their means, since all texts have common words in common.
        supports = targets[:, 1:] - targets[:, 1:].mean(1, keepdim=True)
        keys = torch.linalg.svd(torch.einsum("std,mtd->sm", supports, even[:, 1:])).Vh[-1:]
    elif noised:
        return messages
    return unmix(keys, messages)


def gradient_directions(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    """[width, few]: where real gradients mostly point, over a whole transcript. Noise and decoys point everywhere."""
    rows = (normalize(gradient.flatten(), dim=0).view(-1, gradient.shape[-1]) for gradient in gradients)
    return torch.linalg.eigh(torch.stack([row.T @ row for row in rows]).sum(0)).eigenvectors[:, -_GRADIENT_DIRECTIONS:]


def key_attack(messages: torch.Tensor, gradients: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
    """The private hidden states, as [2, positions, width].

    Across the messages the gradient is the key times one tensor, so the key is its top singular vector. The second
    estimate looks only along `directions`.
    """
    views = (gradients.flatten(1).double(), (gradients @ directions).flatten(1).double())
    return unmix(
        torch.stack([torch.linalg.eigh(view @ view.T).eigenvectors[:, -1] for view in views]).float(), messages
    )


def unmix(keys: torch.Tensor, messages: torch.Tensor) -> torch.Tensor:
    """A true key sums to 1, as each message's weights do. That settles its scale and sign."""
    sums = keys.sum(1, keepdim=True)
    return torch.einsum("km,mtd->ktd", keys / sums.where(sums.abs() > 1e-6, 1.0), messages)


def _peel(knowledge: Knowledge, inverter: Inverter, message: torch.Tensor) -> torch.Tensor:
    """Naive mixing sends one average. Read its strongest text, take that away, and so on."""
    even = knowledge.even(message)
    found = torch.zeros(knowledge.job.defence.sources, *even.shape[1:])
    texts = torch.zeros_like(found)
    for source in [*range(len(found))] * 2:
        found[source] = 0
        rest = even - found.sum(0)
        texts[source] = knowledge.front(inverter.read_even(rest))[0]
        guess = knowledge.even(texts[source])
        found[source] = guess * (guess * rest).sum(-1).view(-1, 1) / guess.square().sum(-1, keepdim=True)
    return texts

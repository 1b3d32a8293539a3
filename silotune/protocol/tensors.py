"""The tensors of a request: the server leaves out what a site can make itself, and the site checks the rest."""

from silotune.errors import RefusalError
from silotune.schema.messages import Request
from silotune.schema.spec import JobSpec
from silotune.training.architecture import Architecture, Weights
from silotune.training.stage_sums import CENTRE
from silotune.training.weights import a_matrices, digest_of_bytes, has_adapters, initial_weights, mismatch, shapes_of


def what_to_send(
    spec: JobSpec, architecture: Architecture, weights: Weights, *, whole: bool
) -> tuple[Weights, str | None]:
    """The tensors, and the digest of A if that is left out because it is still as the seed drew it.

    Unless the site needs the `whole`, adapters that do nothing yet are left out too.
    """
    if not whole and architecture.head and not has_adapters(architecture, weights):
        return {name: weights[name] for name in weights.keys() & {*architecture.head_tensors, CENTRE}}, None
    if not spec.trains_a:
        seeded = a_matrices(architecture, initial_weights(architecture, spec.seed))
        if digest_of_bytes(seeded) == digest_of_bytes(a_matrices(architecture, weights)):
            return {name: value for name, value in weights.items() if name not in seeded}, digest_of_bytes(seeded)
    return weights, None


def checked_weights(
    request: Request, architecture: Architecture, weights: Weights, *, to_train: bool = False
) -> Weights:
    spec, shapes = request.spec, shapes_of(architecture)
    if spec.stages and weights.keys() - {CENTRE} == architecture.head_tensors:
        weights = initial_weights(architecture, spec.seed) | weights
    elif request.seeded_a:
        seeded = a_matrices(architecture, initial_weights(architecture, spec.seed))
        if digest_of_bytes(seeded) != request.seeded_a:
            raise RefusalError("weights", "The seed gives another A here. Use the same model and NumPy release.")
        weights = seeded | weights
    if to_train and spec.stages and architecture.head and CENTRE in weights:
        shapes[CENTRE] = (3, architecture.head_inputs)
    if fault := mismatch(weights, shapes):
        raise RefusalError("weights", f"The weights do not fit the job: {fault}. Check that the models agree.")
    # From here on, equal bytes are an equal model.
    return {name: value.astype("float32", copy=False) for name, value in weights.items()}

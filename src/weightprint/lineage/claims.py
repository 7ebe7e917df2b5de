"""Hold what a model card says against what the weights show. A claim is never evidence."""

from weightprint.results import Claim, ClaimStatus, Pair


def judge(model: str, parent: str, pair: Pair | None, relation: str | None = None) -> Claim:
    """`pair` has the claimed parent as `a`, and is None where that model is not catalogued."""

    def claim(status: ClaimStatus, reason: str) -> Claim:
        return Claim(model=model, parent=parent, status=status, reason=reason)

    if pair is None:
        return claim("unchecked", "The claimed parent is not in the catalogue.")
    if pair.verdict == "inconclusive":
        return claim("unchecked", " ".join(pair.evidence))
    if pair.verdict == "unrelated":
        return claim("contradicted", "No weights are shared with the claimed parent.")
    if pair.upstream == "b":
        return claim("contradicted", "The weights show that the claimed parent came later.")
    # AWQ and its like rescale channels as they quantize, and converters drop unused heads.
    excused = "rescaled" in pair.changes or pair.coverage[0] < 1
    if relation == "quantized" and pair.kind == "modified" and not excused:
        return claim("contradicted", "The card says quantized, but more changed than rounding.")
    if relation in ("finetune", "merge") and pair.kind == "identical":
        return claim("contradicted", f"The card says {relation}, but no weight changed.")
    if pair.upstream == "a":
        return claim("confirmed", "The weights are shared, and the claimed parent is upstream.")
    return claim("confirmed", "The weights are shared; they do not show which came first.")

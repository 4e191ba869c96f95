"""Makes a PrimFunc refuse the calls in which it would reach outside an array or divide by zero.

Each access and each integer division makes a claim about one integer. Ranges prove most claims,
and turn most others into one comparison of sizes. Only where that comparison fails, or the integer
comes from an array, do loops look at each of its values. They run apart from the computation, and
as early as they can. A condition that the program marks as `required` is a claim too.
"""

from tvm import tirx

from dlhub._compiler.arithmetic.requirements import unmarked
from dlhub._compiler.tir.aliases import Stmt
from dlhub._compiler.transforms.checks.claims import Claims
from dlhub._compiler.transforms.checks.guards import guarded
from dlhub._compiler.transforms.checks.placing import check_on_host, with_checks
from dlhub._compiler.transforms.checks.repairs import repaired, with_plain_whiles


def checked(
    name: str, function: tirx.PrimFunc, *, sizes: bool = True
) -> tuple[tirx.PrimFunc, list[Stmt]]:
    """`function` for a CPU, and the checks to put before it once it is scheduled.

    Without `sizes`, only the indices and divisors that come from arrays are checked. The
    function itself gains a check only for an index that it has computed into a buffer.
    """
    function, first = with_checks(name, _repaired_claims(with_plain_whiles(function), sizes=sizes))
    return unmarked(function), first


def checked_on_gpu(name: str, function: tirx.PrimFunc) -> tuple[tirx.PrimFunc, list[Stmt]]:
    """The same for a GPU. Its host checks what the sizes decide, and its threads guard the rest."""
    claims = _repaired_claims(with_plain_whiles(function), sizes=True, repeats=True)
    on_host = {claim: check_on_host(name, claims, claim) for claim in claims.doubtful}
    first = [on_host[claim] for claim in claims.distinct if on_host[claim] is not None]
    on_device = [claim for claim in on_host if on_host[claim] is None]
    return unmarked(guarded(name, claims.function, on_device)), first


def _repaired_claims(function: tirx.PrimFunc, **kinds: bool) -> Claims:
    claims = Claims(function, **kinds)
    safer = repaired(claims)
    return claims if safer.same_as(function) else Claims(safer, **kinds)

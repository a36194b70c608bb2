"""What a report says of sampling, whichever pass the figures came from."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from replay.audit.authorship import Authorship, Claim
from replay.audit.sampling import passages
from replay.audit.sampling.checks import check_claim, lines_of
from replay.audit.sampling.figures import Figures, Following, Pool
from replay.audit.sampling.tested import Tested
from replay.audit.step import OwnFindings
from replay.findings import Attempt
from replay.trust import as_advice
from replay.wording import count

MOST_PASSAGES = 100
CLOSE_RELATIVES = "a few edited tokens, or whether a close relative of the model, such as the next head, wrote the text"
CHOICE = "whether the text was picked from several tries: text without a contract cannot show that"


def describe(authorship: Authorship, test: Callable[[Claim], Sequence[Tested]], seed: int) -> OwnFindings:
    """`test` runs the model, or raises CannotRunError. `seed` is that of the sample, if there is one."""
    attempts = [Attempt(partial(test, claim)) for claim in authorship.claims]
    checks = [check_claim(claim, attempt) for claim, attempt in zip(authorship.claims, attempts, strict=True)]
    tested = [each for attempt in attempts for each in attempt.or_none() or ()]
    summary = [line for each in tested for line in lines_of(each)]
    is_partial = any(len(each.figures) < each.corpus.size for each in tested)
    return OwnFindings(
        checks=[*as_advice(authorship.checks()), *checks],
        scope=_scope(authorship.claims, tested),
        summary=summary,
        not_checked=[*_not_checked(tested, seed), *authorship.not_checked],
        sections={"sampling": _section(authorship, tested, seed if is_partial else None) if tested else None},
    )


def _scope(claims: Sequence[Claim], tested: Sequence[Tested]) -> str:
    """It counts only the texts that could be tested."""
    parts = []
    for claim in claims:
        own = [each for each in tested if each.claim is claim]
        if counted := sum(len(each.figures) for each in own if each.is_testable):
            total = count(sum(each.corpus.size + each.corpus.unreadable for each in own), own[0].corpus.noun)
            parts.append(f"{claim.subject} ({counted:,} of {total})")
    if not parts:
        return "too little text to test" if tested else "no text could be tested"
    has_contract = any(each.has_contract for each in tested)
    against = "the contract's uniforms" if has_contract else "what the model would sample"
    return f"{', '.join(parts)}, against {against}"


def _not_checked(tested: Sequence[Tested], seed: int) -> Iterator[str]:
    for each in tested:
        corpus = each.corpus
        if corpus.unreadable:
            yield f"who wrote {count(corpus.unreadable, corpus.noun)} of {corpus.name}: no prompt and text can be read"
        if not each.is_testable:
            if any(other.is_testable and other.claim is each.claim for other in tested):
                yield f"who wrote {corpus.name}: {count(each.whole.tokens, 'token')} are too few to tell"
        elif left := corpus.size - len(each.figures):
            why = f"they are empty, or outside the sample (--seed {seed})"
            yield f"who wrote {count(left, corpus.noun)} of {corpus.name}: {why}"
    if any(each.is_testable for each in tested):
        yield CLOSE_RELATIVES
    if any(each.is_testable and not each.has_contract for each in tested):
        yield CHOICE


def _section(authorship: Authorship, tested: Sequence[Tested], seed: int | None) -> dict[str, Any]:
    words = Counter(each.finding(figures) for each in tested if each.has_contract for figures in each.figures)
    return {
        "contract": any(each.has_contract for each in tested),
        "counts": {word.value: words[word] for word in Following} if words else None,
        "seed": seed,
        "samplers": [
            {"of": each.corpus.name, **asdict(each.corpus.sampler), "origin": each.corpus.sampler_origin}
            for each in tested
        ],
        "rows": [_row(each, figures) for each in tested for figures in each.figures],
        "pools": [_pool(each, pool) for each in tested for pool in (each.whole, *each.groups) if pool.members],
        "passages": list(_passages(authorship, tested)),
    }


def _row(tested: Tested, figures: Figures) -> dict[str, Any]:
    draws = figures.draws
    return {
        "row": figures.text.row,
        "of": tested.corpus.name,
        "origin": figures.text.origin,
        "finding": tested.finding(figures).value,
        "tokens": figures.tokens,
        "score": figures.score,
        "room": draws.room if draws else None,
        "misses": draws.misses if draws else None,
        "largest_miss": draws.largest_miss if draws else None,
        "strays": [] if tested.doubt else figures.strays.tolist(),
        "swayed": figures.swayed,
        "outside": len(figures.outside),
        "mean_rank": figures.rank_sum / figures.tokens,
    }


def _pool(tested: Tested, pool: Pool) -> dict[str, Any]:
    return {
        "name": pool.name,
        "of": tested.corpus.name,
        "author": tested.claim.author_name,
        "is_claimed": tested.corpus.is_claimed,
        "is_group": pool is not tested.whole,
        "likeness": pool.likeness.value,
        "texts": len(pool.members),
        "tokens": pool.tokens,
        "outside_share": pool.outside_share,
        "mean_rank": pool.mean_rank,
    }


def _passages(authorship: Authorship, tested: Sequence[Tested]) -> Iterator[dict[str, Any]]:
    marked = [[(each, figures) for figures in each.figures if each.is_marked(figures)] for each in tested]
    if not any(marked):
        return
    decode = passages.decoder(authorship.tokenizer)
    for of_corpus in marked:
        for each, figures in of_corpus[: max(1, MOST_PASSAGES // len(tested))]:
            positions = figures.strays if each.has_contract else figures.outside
            parts = list(passages.parts_of(figures.text.tokens.targets, positions, decode))
            yield {"row": figures.text.row, "of": each.corpus.name, "marked": len(positions), "parts": parts}

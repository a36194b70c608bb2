"""The check of one claim, and the lines that tell of it. Nothing here rests on a basis that can accuse."""

from collections.abc import Callable, Iterator, Sequence

from replay.audit.authorship import Claim
from replay.audit.sampling.figures import FEWEST_POOLED_TOKENS, MOST_OUTSIDE, Figures, Following, Likeness, Pool
from replay.audit.sampling.tested import Tested
from replay.findings import Findings, check
from replay.trust import Basis, CannotRunError, Check, nothing_to_check
from replay.wording import count, join_truncated, sentence

ROWS_NAMED = 12


def check_claim(claim: Claim, tested: Callable[[], Sequence[Tested]]) -> Check:
    return check(claim.check_id)(_check)(tested)


def _check(found: Findings, tested: Callable[[], Sequence[Tested]]) -> str:
    claimed = [each for each in tested() if each.corpus.is_claimed]
    results = [_draws(found, each) if each.has_contract else _likeness(found, each) for each in claimed]
    if not any(results):
        remedy = "; raise --sample" if any(len(each.figures) < each.corpus.size for each in claimed) else ""
        tokens = count(sum(each.whole.tokens for each in claimed), "token")
        raise nothing_to_check(
            f"{tokens} of sampled text are too few to tell an author; it takes {FEWEST_POOLED_TOKENS:,}{remedy}"
        )
    return "; ".join(filter(None, results))


def _rows(figures: Sequence[Figures]) -> str:
    return f"{'row' if len(figures) == 1 else 'rows'} {join_truncated((each.text.row for each in figures), ROWS_NAMED)}"


def _draws(found: Findings, tested: Tested) -> str:
    total = count(len(tested.figures), tested.corpus.noun)
    followed, others = tested.that(Following.FOLLOWED), tested.that(Following.NOT_FOLLOWED)
    if tested.doubt and tested.astray:
        astray = f"our uniforms do not draw {len(tested.astray):,} of {total}"
        raise CannotRunError(f"unclear: {astray}, but {tested.doubt}, and a wrong guess looks like free sampling")
    if not followed and not others:
        raise CannotRunError(f"unclear: every {tested.corpus.noun} is too short, too noisy or between the rules")
    if others:
        text = f"{len(others):,} of {total} did not follow the sampling contract: {_rows(others)}"
        caveat = (
            "" if followed else "; none does, as would also be so if its uniforms were made in a way we do not know"
        )
        found.note(Basis.ODDITY, text + caveat)
    return f"{len(followed):,} of {total} followed the sampling contract"


def _likeness(found: Findings, tested: Tested) -> str:
    """Empty if it has too few tokens to test."""
    whole = tested.whole
    unlike = [pool for pool in tested.groups if pool.likeness is Likeness.UNLIKE]
    if whole.likeness is Likeness.UNLIKE:
        found.note(Basis.ODDITY, _of_pool(whole, tested))
    elif unlike:
        names = join_truncated((pool.name for pool in unlike), 4)
        groups = f"{len(unlike):,} of the {count(len(tested.groups), 'group')} long enough to test"
        found.note(Basis.ODDITY, f"{whole.name}: unlike {tested.claim.author_name} in {groups} ({names})")
    return "" if whole.likeness is Likeness.UNCLEAR else _of_pool(whole, tested)


def _of_pool(pool: Pool, tested: Tested) -> str:
    author = tested.claim.author_name
    figures = (
        f"{pool.outside_share:.2%} of {count(pool.tokens, 'token')} lie outside its support, and their mean rank is "
        f"{pool.mean_rank:.3f}, where sampling gives 0.5"
    )
    if pool.likeness is Likeness.LIKE:
        return f"{pool.name}: {author} could have written the text ({figures})"
    is_cooler = pool.outside_share <= MOST_OUTSIDE and pool.mean_rank < 0.5
    cause = "greedy or cooler sampling" if is_cooler else "another author, other settings, another prompt or edits"
    doubt = f"; {tested.corpus.sampler_doubt}" if tested.corpus.sampler_doubt else ""
    return f"{pool.name}: unlike {author} ({figures}); {cause} in some or all of it would do that{doubt}"


def lines_of(tested: Tested) -> Iterator[str]:
    """For a report's summary. What a warning already says is left out."""
    is_tested = tested.whole.likeness is not Likeness.UNCLEAR
    if tested.has_contract:
        yield from _lines_of_draws(tested)
    is_warned_of = tested.corpus.is_claimed and not tested.has_contract and tested.whole.likeness is Likeness.UNLIKE
    if is_tested and not is_warned_of:
        yield sentence(_of_pool(tested.whole, tested))


def _lines_of_draws(tested: Tested) -> Iterator[str]:
    followed, unclear = tested.that(Following.FOLLOWED), tested.that(Following.UNCLEAR)
    if followed:
        tokens = sum(each.tokens for each in followed)
        misses = sum(each.draws.misses for each in followed if each.draws)
        room = sum(each.draws.room for each in followed if each.draws)
        with_strays = sum(map(tested.is_marked, followed))
        line = f"{len(followed):,} of {count(len(tested.figures), tested.corpus.noun)} followed the sampling contract"
        if with_strays:
            line += f", {with_strays:,} of them but for a few stray tokens"
        line += (
            f": their uniforms draw {1 - misses / tokens:.1%} of their tokens, and by chance {1 - room / tokens:.1%}."
        )
        if unclear:
            line += f" {len(unclear):,} {'is' if len(unclear) == 1 else 'are'} unclear."
        yield line
    edited = [each for each in (*followed, *unclear) if tested.is_marked(each)]
    if edited:
        strays = count(sum(len(each.strays) for each in edited), "token")
        rows = _rows(sorted(edited, key=lambda each: each.text.row))
        yield f"Not explained by ordinary rounding: {strays} in {rows}. Edits do that, but a few prove nothing."

"""A corpus whose texts have been measured: each one's word, and its pools."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from replay.audit.authorship import Claim, Corpus
from replay.audit.sampling.figures import Figures, Following, Likeness, Pool


@dataclass(frozen=True)
class Tested:
    claim: Claim
    corpus: Corpus
    figures: Sequence[Figures]

    @cached_property
    def has_contract(self) -> bool:
        return any(each.draws for each in self.figures)

    @property
    def is_testable(self) -> bool:
        return self.has_contract or self.whole.likeness is not Likeness.UNCLEAR

    @cached_property
    def has_follower(self) -> bool:
        """One text that follows its uniforms shows that ours are the ones that were due."""
        return any(each.following is Following.FOLLOWED for each in self.figures)

    @cached_property
    def doubt(self) -> str | None:
        """Why no text is called `not followed`. Wrong uniforms look exactly like free sampling."""
        return (None if self.has_follower else self.corpus.uniforms_doubt) or self.corpus.sampler_doubt

    @cached_property
    def astray(self) -> list[Figures]:
        """Those that are `not followed`, or would be but for the doubt."""
        return [each for each in self.figures if each.following is Following.NOT_FOLLOWED]

    def finding(self, figures: Figures) -> Following:
        is_doubted = self.doubt and figures.following is Following.NOT_FOLLOWED
        return Following.UNCLEAR if is_doubted else figures.following

    def that(self, finding: Following) -> list[Figures]:
        return [each for each in self.figures if self.finding(each) is finding]

    def is_marked(self, figures: Figures) -> bool:
        """Whether a text is worth a look of its own."""
        if self.has_contract:
            return bool(len(figures.strays)) and not self.doubt
        if not self.corpus.is_claimed:
            return False
        return bool(len(figures.strays)) or (bool(len(figures.outside)) and figures in self._in_unlike_pools)

    @cached_property
    def whole(self) -> Pool:
        """Under a contract, only the texts that the uniforms do not account for."""
        if self.has_contract and len(self.astray) < len(self.figures):
            return Pool("those that our uniforms do not draw, taken together", self.astray)
        return Pool(self.corpus.name, self.figures)

    @cached_property
    def groups(self) -> list[Pool]:
        """Those of its groups that are long enough to test, if it has several."""
        members = defaultdict(list)
        for each in self.whole.members:
            if each.text.group:
                members[each.text.group].append(each)
        pools = [Pool(name, of_group) for name, of_group in members.items()]
        return [pool for pool in pools if pool.likeness is not Likeness.UNCLEAR and len(pools) > 1]

    @cached_property
    def _in_unlike_pools(self) -> set[Figures]:
        pools = [pool for pool in (self.whole, *self.groups) if pool.likeness is Likeness.UNLIKE]
        return {each for pool in pools for each in pool.members}

"""Compares drafting networks that had the same training, and measures what is particular to each.

python -m benchmarks.networks --drafters FOLDER [--prompts FILE] [--per-category N] [PART ...]
"""

from time import perf_counter
from typing import Any

import torch

from hf_specgen.hf.chat import encode

from .trained import Bench, main

METHODS = ("dflash", "eagle3", "specblock", "hspec", "flexdraft")
SUBJECTS = (
    "a library, a hospital, a football club, a bakery, an airport, a school, a zoo, a bank, a museum, a farm, "
    "a hotel, a cinema, a garage, a harbour, a pharmacy, a theatre, a gym, a railway, a vineyard, a newspaper, "
    "a dentist, a university, a factory, a restaurant, a post office, a campsite, a lighthouse, an orchestra, "
    "a fire station, a market, a mine, a prison, a radio station, a ski resort, a warehouse, an observatory"
).split(", ")
# Kinds of text that the model's own training text hardly has.
UNFAMILIAR = {
    "XML": "Write an XML document that describes {}. Give only the XML.",
    "Italian": "Rispondi in italiano. Racconta la storia di questo luogo: {}.",
}
ADAPTING_TOKENS = 2000


class Networks(Bench):
    def methods(self) -> None:
        self._with_drafting_times({name: self.load(name, budget=16) for name in METHODS})

    def blocks(self) -> None:
        one_block = self.load("specblock", budget=16, blocks=1)
        self._with_drafting_times({"eagle3": self.load("eagle3", budget=16), "specblock, one block": one_block})

    def _with_drafting_times(self, drafters: dict[str, Any]) -> None:
        seconds = {name: _time_drafting(drafter) for name, drafter in drafters.items()}
        self.compare(drafters)
        print("drafting:", ", ".join(f"{name} {1e3 * sum(own) / len(own):.2f} ms" for name, own in seconds.items()))

    def calibration(self) -> None:
        calibrated, bare = (self.load("flexdraft", budget=16, mode="sequential") for _ in range(2))
        for weight in bare.modules.network.anchor_bias_mlp[-1].parameters():
            weight.data = torch.zeros_like(weight)
        self.compare({"without calibration": bare, "with it": calibrated})

    def modes(self) -> None:
        for budget, rows in ((16, 1), (2, 1), (4, 8)):
            print(f"budget {budget}, batches of {rows}")
            modes = ("sequential", "parallel", "auto")
            self.compare({mode: self.load("flexdraft", budget=budget, mode=mode) for mode in modes}, batch_size=rows)

    def memory(self) -> None:
        """What a sequence's draft state holds between rounds."""
        for name in ("hspec", "dflash"):
            for length in (400, 4000):
                drafter = self.load(name, budget=16)
                states: list[Any] = []
                begin = drafter.begin
                drafter.begin = lambda request, begin=begin, states=states: states.append(begin(request)) or states[-1]
                ids = torch.tensor([[token for row in self.rows * length for token in row][:length]])
                self.model.generate(ids, assistant_model=drafter, max_new_tokens=8, min_new_tokens=8)
                held = [one for one in (*vars(states[0].cache).values(), *states[0].unread) if torch.is_tensor(one)]
                print(f"{name}, {length} tokens: {sum(one.untyped_storage().nbytes() for one in held):,} bytes")

    def adaptation(self) -> None:
        """It adapts on some prompts of a kind, and is measured on others."""
        for kind, template in UNFAMILIAR.items():
            rows = [encode(self.tokenizer, [template.format(subject)]) for subject in SUBJECTS]
            fixed, adapting = (self.load("specblock", budget=16, adapt=adapt) for adapt in (False, True))
            while adapting.stats.tokens < ADAPTING_TOKENS:
                self.run([rows.pop()], adapting)
            print(f"{kind}, after {adapting.stats.tokens} tokens")
            self.compare({"fixed": fixed, "adapting": adapting}, rows=rows[:8])


def _time_drafting(drafter: Any) -> list[float]:
    """The list gets the seconds of each round's `propose`."""
    seconds: list[float] = []
    make = drafter.proposer

    def proposer(target: Any) -> Any:
        made = make(target)
        propose = made.propose

        def timed(budgets: Any) -> Any:
            start, trees = perf_counter(), propose(budgets)
            seconds.append(perf_counter() - start)
            return trees

        made.propose = timed
        return made

    drafter.proposer = proposer
    return seconds


if __name__ == "__main__":
    main(Networks, ["methods", "blocks", "calibration", "modes", "memory", "adaptation"], __doc__)

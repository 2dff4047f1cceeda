"""A pass's quantized linears. Each shard is written once it is whole, and no weight stays in memory after that."""

from pathlib import Path

from quantkit.formats.files import Files
from quantkit.formats.output import write_json
from quantkit.formats.writer import Shard, Writer, shard_of
from quantkit.team import Team
from quantkit.weights import QuantizedWeight

REMARKS = "remarks.json"
Weights = dict[str, QuantizedWeight]


class Results:
    """Every process of a team makes the same calls. Only the leader has the files."""

    def __init__(self, writer: Writer, folder: Path, team: Team) -> None:
        self.writer, self.folder, self.team = writer, folder, team
        self._pending: Weights = {}
        remarks = team.from_leader(Files(folder).json(REMARKS))
        self.fallbacks: set[str] = set(remarks.get("fallbacks", ()))  # linears that were rounded to nearest
        self.starved: set[str] = set(remarks.get("starved", ()))  # experts that saw too few tokens

    @property
    def finished_blocks(self) -> int:
        missing = (shard.block for shard in self.writer.shards if shard.block >= 0 and not self._exists(shard))
        return self.team.from_leader(next(missing, self.writer.source.blocks))

    def _exists(self, shard: Shard) -> bool:
        return (self.folder / self.writer.shard_name(shard)).exists()

    def known(self, names: list[str]) -> Weights:
        """Those of a part's linears that are solved already."""
        found: Weights = {}
        if self.team.leads:
            shard, packed = shard_of(names[0]), [name for name in names if name in self.writer.contents.packed]
            pending = {name: self._pending[name] for name in packed if name in self._pending}
            found = self.writer.written(self.folder, shard, packed) if self._exists(shard) else pending
        return self.team.from_leader(found)

    def add(self, weights: Weights) -> None:
        if self.team.leads and weights:
            self._pending |= weights
            shard = shard_of(next(iter(weights)))
            if all(name in self._pending for name in self.writer.packed_in(shard)):
                self._write(shard)

    def close(self, block: int) -> None:
        """Write those of a block's shards that have nothing to quantize. Block -1 is what lies outside the blocks."""
        for shard in self.writer.shards if self.team.leads else ():
            if shard.block == block and not self._exists(shard):
                self._write(shard)

    def _write(self, shard: Shard) -> None:
        write_json(self.folder / REMARKS, {"fallbacks": sorted(self.fallbacks), "starved": sorted(self.starved)})
        self.writer.write(self.folder, shard, self._pending.pop)

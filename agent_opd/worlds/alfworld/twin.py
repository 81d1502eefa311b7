"""The builtin engine: ALFWorld's rules in plain Python, with the official engine's exact text."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from agent_opd.worlds.alfworld.games import Game, room_of

# verb -> (what the object must be, the appliance's type, the state gained, the state lost)
TREATMENTS = {
    "clean": ("cleanable", "sinkbasintype", "isclean", None),
    "heat": ("heatable", "microwavetype", "ishot", "iscool"),
    "cool": ("coolable", "fridgetype", "iscool", "ishot"),
}
_CHANGING = ("opened", "isclean", "ishot", "iscool", "issliced", "istoggled")


class Twin:
    """One play of one game. Read `text`, `admissible` and `won`; call `step`."""

    def __init__(self, game: Game) -> None:
        self.game = game
        self.room = room = room_of(game)
        self.type_of = dict(room.pairs["objecttype"] + room.pairs["receptacletype"])
        self.place_of = dict(room.pairs["receptacleatlocation"])  # receptacles can share a place
        self._can_contain = set(room.pairs["cancontain"])

        self.location = room.start
        self.held: str | None = None
        self.flags = defaultdict(set, {flag: set(names) for flag, names in room.flags.items()})
        self.contents: dict[str, set[str]] = defaultdict(set)  # of receptacles, mugs and bowls
        for thing, container in room.pairs["inreceptacle"] + room.pairs["inreceptacleobject"]:
            self.contents[container].add(thing)
        self._lying_at: dict[str, set[str]] = defaultdict(set)  # by location
        for thing, location in room.pairs["objectatlocation"]:
            self._lying_at[location].add(thing)
        self._taken_from: dict[str, set[str]] = defaultdict(set)  # by receptacle

        self._first_facts = self._facts()
        welcome = "-= Welcome to TextWorld, ALFRED! =-"
        view = self._look(opening=True)
        self._show(f"{welcome}\n\n{view}\n\nYour task is to: {game.sentence}")

    def step(self, command: str) -> None:
        action = self._actions.get(command.strip())
        self._show(action() if action else "Nothing happens.")

    def close(self) -> None:
        """Nothing to give back; the official engine frees a seat here."""

    def key(self) -> str:
        """The state, as the agent's place and hand, and each fact that differs from the start."""
        facts, first = self._facts(), self._first_facts
        changes = [*sorted(facts - first), *(f"not {fact}" for fact in sorted(first - facts))]
        return "; ".join([f"at {self.location}", f"holding {self.held or 'nothing'}", *changes])

    def _facts(self) -> set[str]:
        facts = {f"{flag} {thing}" for flag in _CHANGING for thing in self.flags[flag]}
        places = self.contents | self._lying_at
        return facts | {f"{thing} in {place}" for place, some in places.items() for thing in some}

    def here(self) -> list[str]:
        return [name for name, place in self.place_of.items() if place == self.location]

    def is_closed(self, receptacle: str) -> bool:
        return receptacle in self.flags["openable"] and receptacle not in self.flags["opened"]

    def of_type(self, wanted: str, names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if self.type_of.get(name) == wanted)

    def _show(self, text: str) -> None:
        self._actions = self._possible_actions()
        self.text = text
        self.admissible = sorted(self._actions)
        self.won = self._goal_holds()

    def _possible_actions(self) -> dict[str, Callable[[], str]]:
        actions: dict[str, Callable[[], str]] = {"look": self._look, "inventory": self._inventory}
        actions["help"] = lambda: self.game.help_text
        flags, held = self.flags, self.held
        for receptacle, place in self.place_of.items():
            if place != self.location:
                actions[f"go to {receptacle}"] = partial(self._go, receptacle)
                continue
            closed, kind = self.is_closed(receptacle), self.type_of.get(receptacle)
            actions[f"examine {receptacle}"] = partial(self._view, receptacle)
            if closed:
                actions[f"open {receptacle}"] = partial(self._open, receptacle)
            elif receptacle in flags["openable"]:
                actions[f"close {receptacle}"] = partial(self._shut, receptacle)
            for thing in self.contents[receptacle]:
                if thing in flags["toggleable"]:
                    actions[f"use {thing}"] = partial(self._use, thing)
                if thing in flags["pickupable"] and not held and not closed:
                    take = partial(self._take, thing, receptacle)
                    actions[f"take {thing} from {receptacle}"] = take
            if held and not closed and (kind, self.type_of.get(held)) in self._can_contain:
                actions[f"move {held} to {receptacle}"] = partial(self._move, held, receptacle)
            for verb, (ability, appliance, _, _) in TREATMENTS.items():
                if held and kind == appliance and held in flags[ability]:
                    treat = partial(self._treat, verb, held, receptacle)
                    actions[f"{verb} {held} with {receptacle}"] = treat
        if held:
            actions[f"examine {held}"] = partial(self._examine, held)
            if self.type_of.get(held) in ("knifetype", "butterknifetype"):
                for thing in self._lying_at[self.location] & flags["sliceable"]:
                    actions[f"slice {thing} with {held}"] = partial(self._slice, thing)
        return actions

    def _goal_holds(self) -> bool:
        goal = self.room.goal
        if goal.task_type == "look":
            nearby = {thing for receptacle in self.here() for thing in self.contents[receptacle]}
            lit = self.of_type(goal.target_type, nearby & self.flags["istoggled"])
            return bool(lit) and self.type_of.get(self.held or "") == goal.object_type
        for target in self.of_type(goal.target_type, self.place_of):
            things = set(self.of_type(goal.object_type, self.contents[target]))
            if goal.task_type in TREATMENTS:
                ability, _, state, _ = TREATMENTS[goal.task_type]
                things &= self.flags[ability] & self.flags[state]
            if len(things) >= (2 if goal.task_type == "two" else 1):
                return True
        return False

    # Each action changes the state and returns the game's reply.

    def _go(self, receptacle: str) -> str:
        self.location = self.place_of[receptacle]
        return f"You arrive at {receptacle}. {self._view(receptacle)}"

    def _open(self, receptacle: str) -> str:
        self.flags["opened"].add(receptacle)
        return f"You open the {receptacle}. {self._view(receptacle)}"

    def _shut(self, receptacle: str) -> str:
        self.flags["opened"].remove(receptacle)
        return f"You close the {receptacle}."

    def _take(self, thing: str, receptacle: str) -> str:
        self.held = thing
        self.contents[receptacle].remove(thing)  # it stays in any other receptacle that lists it
        self._taken_from[receptacle].add(thing)
        self._lying_at[self.location].discard(thing)
        return f"You pick up the {thing} from the {receptacle}."

    def _move(self, thing: str, receptacle: str) -> str:
        self.held = None
        self.contents[receptacle].add(thing)
        self._lying_at[self.location].add(thing)
        return f"You move the {thing} to the {receptacle}."

    def _treat(self, verb: str, thing: str, appliance: str) -> str:
        _, _, gained, lost = TREATMENTS[verb]
        self.flags[gained].add(thing)
        if lost:
            self.flags[lost].discard(thing)
        return f"You {verb} the {thing} using the {appliance}."

    def _use(self, thing: str) -> str:
        self.flags["istoggled"].add(thing)
        return f"You turn on the {thing}."

    def _slice(self, thing: str) -> str:
        self.flags["issliced"].add(thing)
        return f"You sliced the {thing} with the {self.held}."

    def _view(self, receptacle: str) -> str:
        if self.is_closed(receptacle):
            return f"The {receptacle} is closed."
        things = self._list(self.contents[receptacle])
        if receptacle in self.flags["openable"]:
            return f"The {receptacle} is open. In it, you see {things}."
        return f"On the {receptacle}, you see {things}."

    def _examine(self, thing: str) -> str:
        if thing in self.flags["isreceptacleobject"]:
            return f"This is a normal {thing}. In it, you see {self._list(self.contents[thing])}."
        states = [word for word in ("hot", "cool", "clean") if thing in self.flags["is" + word]]
        words = " and ".join(states) + (" sliced" if thing in self.flags["issliced"] else "")
        if not words:
            return f"There's nothing special about {thing}."
        return f"This is a {'cold' if words == 'cool' else words.strip()} {thing}."

    def _look(self, opening: bool = False) -> str:
        here = self.here()
        if not here:
            around = self._list(self.place_of if opening else [])  # `look` here shows nothing
            return f"You are in the middle of a room. Looking quickly around you, you see {around}."
        # The official engine lists a thing once for each receptacle here that it was taken from.
        loose = [
            thing
            for receptacle in here
            for thing in self._taken_from[receptacle] - self.contents[receptacle]
            if thing in self._lying_at[self.location]
        ]
        faced = self._list(here, article="")
        return f"You are facing the {faced}. Next to it, you see {self._list(loose)}."

    def _inventory(self) -> str:
        if self.held:
            return f"You are carrying: a {self.held}."
        return "You are not carrying anything."

    def _list(self, names: Iterable[str], article: str = "a ") -> str:
        items = [article + name for name in sorted(names, key=self.room.order.__getitem__)]
        if len(items) < 2:
            return items[0] if items else "nothing"
        return ", ".join(items[:-1]) + ", and " + items[-1]

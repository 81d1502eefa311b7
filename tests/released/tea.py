from itertools import permutations

from envs import Env, Observation, Task

HERBS = ["anise", "basil", "clove", "dill", "fennel", "ginger", "lemon", "mint", "sage", "thyme"]
ACTIONS = (*(f"add {herb}" for herb in HERBS), "serve")


class Tea(Env):
    role = "You brew tea to order, one action per turn."

    def tasks(self, split):
        orders = [" ".join(herbs) for herbs in permutations(HERBS, 2)]
        held_out = orders[::4]
        chosen = held_out if split == "test" else [x for x in orders if x not in held_out]
        return [Task(id=order, text=f"Brew {order.replace(' ', ' and ')} tea.") for order in chosen]

    def reset(self, task):
        self.wanted, self.pot = task.id.split(), []
        return Observation("The pot is empty.", admissible=ACTIONS)

    def step(self, action):
        if action == "serve":
            won = sorted(self.pot) == sorted(self.wanted)
            return Observation("Served.", reward=float(won), won=won, done=True)
        if action not in ACTIONS:
            return Observation("Nothing happens.", admissible=ACTIONS)
        self.pot.append(action.removeprefix("add "))
        return Observation(f"The pot holds {' '.join(self.pot)}.", admissible=ACTIONS)

    def reference_path(self, task):
        return [*(f"add {herb}" for herb in task.id.split()), "serve"]

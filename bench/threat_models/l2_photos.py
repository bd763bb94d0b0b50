"""The query cost of the L2 attacks on ResNet-18, at eps 5 and a budget of 1,000. Resumable."""

from bench.common import (
    create_argument_parser,
    export_once,
    get_photo_source,
    get_victim,
    measure_attack,
    print_table,
)
from fissure.engine.attacks.registry import L2_ATTACKS

SURROGATE = "resnet18.a1_in1k"


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--attacks", nargs="+", default=["square", "mosaic", "gfcs", "guided"])
    args = parser.parse_args()
    options = {"norm": "l2", "eps": 5, "budget": 1000, "limit": args.count, **get_photo_source(args.data)}

    def measure_row(attack: str) -> list[str]:
        takes_surrogates = L2_ATTACKS[attack].takes_surrogates
        surrogates = [export_once(f"timm:{SURROGATE}", SURROGATE, gradient=True)] if takes_surrogates else []
        name, model = f"l2/resnet18 {attack}", get_victim("resnet18")
        return [attack, *measure_attack(name, model, attack=attack, surrogates=surrogates, **options).cells]

    print_table(["Attack", "Fooled", "Cost", "Median"], map(measure_row, args.attacks))


if __name__ == "__main__":
    main()

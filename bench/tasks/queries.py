"""Query cost of `auto` and Square on an embedding model and on a multi-label model. Resumable."""

from bench.common import (
    create_argument_parser,
    export_once,
    get_photo_source,
    measure_attack,
    print_table,
)

# The a1 recipe trains with binary cross-entropy, so each class has its own sigmoid.
VICTIMS = {
    "embedding": ("hf:facebook/dinov2-small", "dinov2-small", {"threshold": 0.8, "limit": 20, "budget": 200}),
    "multilabel": (
        "timm:resnet18.a1_in1k",
        "resnet18.a1_in1k",
        {"labels": "none", "eps": "4/255", "limit": 20, "budget": 200},
    ),
}

if __name__ == "__main__":
    parser = create_argument_parser(__doc__)
    parser.add_argument("task", choices=VICTIMS)
    parser.add_argument("--attacks", nargs="+", default=["auto", "square"])
    arguments = parser.parse_args()
    source, name, options = VICTIMS[arguments.task]
    model = export_once(source, name)
    options |= {"task": arguments.task, "data": get_photo_source(arguments.data)["data"], "workers": 1}
    print_table(
        ["Attack", "Fooled", "Mean queries (95% interval)", "Median"],
        (
            [attack, *measure_attack(f"{arguments.task}-{attack}", model, attack=attack, **options).cells]
            for attack in arguments.attacks
        ),
    )

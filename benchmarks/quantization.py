"""The workloads of `throughput` with 8-bit experts, against demask's own bfloat16.

Both get the same prompts.
"""

from benchmarks.tables import table
from benchmarks.throughput import measure_workloads


def main() -> None:
    results = [
        measure_workloads(repeatable=True, quantization=quantization)
        for quantization in ("none", "fp8")
    ]
    rows = [
        {
            "Requests": f"{wide['requests']}",
            "Prompt": f"{wide['prompt_tokens']:,}",
            "bfloat16, tokens/s": f"{wide['tokens_per_second']:,.0f}",
            "fp8, tokens/s": f"{narrow['tokens_per_second']:,.0f}",
            "Ratio": f"{narrow['tokens_per_second'] / wide['tokens_per_second']:.2f}",
            "Experts per layer": f"{wide['experts_touched']:.0f} / {narrow['experts_touched']:.0f}",
        }
        for wide, narrow in zip(*results, strict=True)
    ]
    print(table(rows))


if __name__ == "__main__":
    main()

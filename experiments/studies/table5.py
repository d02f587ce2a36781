"""Table 5 of the fusion report: three ways to fuse the latents.

ascjax study --config=table5 --data=DATA
"""

from ascjax import Study, Variant


def get_config() -> Study:
    return Study(
        published_on="TAU Audio-Visual 2021",
        variants=[
            Variant("Sum", "fusion", published=(0.6958, 0.907)),
            Variant("Concatenation", "fusion_concat", published=(0.7085, 0.924)),
            Variant("MFB", "fusion_mfb", published=(0.7013, 0.943)),
        ],
    )

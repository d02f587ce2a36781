"""Table 4 of the fusion report: each sub-network, and their fusion.

ascjax study --config=table4 --data=DATA
"""

from ascjax import Study, Variant


def get_config() -> Study:
    return Study(
        published_on="TAU Audio-Visual 2021",
        variants=[
            Variant("Waveform", "waveform", published=(0.6179, 1.051)),
            Variant("Spectrogram", "spectrogram", published=(0.6629, 1.046)),
            Variant("Fusion", "fusion", published=(0.6958, 0.907)),
        ],
    )

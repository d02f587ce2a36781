"""Table 6 of the fusion report: fusion against larger sub-networks.

ascjax study --config=table6 --data=DATA
"""

from ascjax import Study, Variant


def get_config() -> Study:
    return Study(
        published_on="TAU Audio-Visual 2021",
        variants=[
            Variant("Fusion", "fusion", published=(0.6958, 0.907)),
            Variant("Large spectrogram", "spectrogram_large", published=(0.6648, 1.043)),
            Variant("Large waveform", "waveform_large", published=(0.6344, 1.041)),
        ],
    )

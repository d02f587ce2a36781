"""Table 7 of the fusion report: sub-networks against the fusion model's own branches.

ascjax study --config=table7 --data=DATA
"""

from ascjax import Study, Variant


def get_config() -> Study:
    return Study(
        published_on="TAU Audio-Visual 2021",
        variants=[
            Variant("Spectrogram", "spectrogram", published=(0.6629, 1.046)),
            Variant(
                "Fusion, spectrogram only", "fusion", without="waveform", published=(0.5133, 1.72)
            ),
            Variant("Waveform", "waveform", published=(0.6179, 1.051)),
            Variant(
                "Fusion, waveform only", "fusion", without="spectrogram", published=(0.3151, 2.5)
            ),
        ],
    )

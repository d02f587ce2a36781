"""Table 3 of the fusion report: the waveform sub-network's first layer.

ascjax study --config=table3 --data=DATA
"""

from ascjax import Study, Variant


def get_config() -> Study:
    return Study(
        published_on="TAU Audio-Visual 2021",
        variants=[
            Variant("Plain", "waveform", {"model.first_layer": "plain"}, published=(0.622, 1.068)),
            Variant("Gabor", "waveform", {"model.first_layer": "gabor"}, published=(0.421, 2.006)),
            Variant("Sinc", "waveform", published=(0.6482, 1.067)),
        ],
    )

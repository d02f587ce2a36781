"""`pretrained` on the Audio Spectrogram Transformer: a large teacher, for users with a GPU.

    ascjax --config=pretrained_ast --data=DATA

Its weights are a 350 MB download from Hugging Face. For a copy on disk, add
--config.train.init_from=FOLDER. The real weights have not been run; see docs/recipes.md.
"""

from ascjax import Config, recipe


def get_config() -> Config:
    config = recipe("pretrained")
    config.audio.sample_rate = 16_000
    config.features.n_fft, config.features.hop_length = 4096, 1024
    config.features.transient_n_fft, config.features.transient_bins = 128, 24
    config.features.harmonic_n_fft, config.features.harmonic_bins = 512, 96
    config.model.architecture = "ast_panel"
    config.train.init_from = "hf:MIT/ast-finetuned-audioset-10-10-0.4593"
    config.train.slow_factor = 0.0025
    return config

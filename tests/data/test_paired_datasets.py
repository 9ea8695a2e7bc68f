from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy import signal

from mobilefit.data.audio import Spectrogram, load_spectrogram
from mobilefit.data.modalities import Modalities, Modality, Vector
from mobilefit.data.paired_datasets import PairedDataset, open_paired_dataset, read_modalities_table
from mobilefit.errors import MobilefitError
from tests import samples, scenes

SPECTROGRAM = Spectrogram(scenes.SAMPLE_RATE, 800, 128, 64, 8)
MODALITIES = Modalities(
    (
        Modality("photo", ("photo",), samples.PREPROCESS),
        Modality("sound", ("sound",), SPECTROGRAM),
        Modality("tilt", ("tilt_*",), Vector((0, 0), (1, 1))),
    )
)


@pytest.fixture
def table():
    return scenes.write_fusion_dataset(Path("data"), 30).with_name("pairs.csv")


def open_table(table) -> PairedDataset:
    return open_paired_dataset(read_modalities_table(table, MODALITIES), MODALITIES, 0)


def test_spectrogram_matches_scipy_stft_with_mel_filters():
    waveform = np.random.default_rng(0).normal(0, 0.1, 1001).astype(np.float32)
    window = signal.get_window("hann", 128)
    frequencies, _, spectrum = signal.stft(
        waveform[100:900], scenes.SAMPLE_RATE, window, 128, 64, boundary=None, padded=False
    )
    mels = 2595 * np.log10(1 + frequencies / 700)
    edges = np.linspace(0, mels[-1], 10)
    filters = np.array([np.interp(mels, edges[band : band + 3], [0, 1, 0]) for band in range(8)])
    np.testing.assert_allclose(
        SPECTROGRAM.compute_log_mel(waveform)[0],
        np.log(filters @ np.abs(spectrum * window.sum()) ** 2 + 1e-6),
        atol=1e-4,
    )


@pytest.mark.parametrize(("subtype", "channels"), [("PCM_16", 2), ("PCM_24", 1), ("PCM_32", 1), ("FLOAT", 6)])
@pytest.mark.parametrize("length", [301, 2001])
def test_load_spectrogram_is_invariant_to_wav_encoding(subtype, channels, length):
    waveform = np.random.default_rng(0).uniform(-0.5, 0.5, length).astype(np.float32)
    soundfile.write("clip.WAV", np.tile(waveform[:, None], channels), scenes.SAMPLE_RATE, subtype, format="WAVEX")
    np.testing.assert_allclose(
        load_spectrogram(Path("clip.WAV"), SPECTROGRAM), SPECTROGRAM.compute_log_mel(waveform), atol=0.05
    )


def test_paired_table_accepts_spreadsheet_formatting(table):
    expected, (header, *rows) = open_table(table).dataset, table.read_text().replace(",", " ; ").splitlines()
    table.write_text("\r\n".join(["\ufeffMy samples", "", header.title(), *rows[:9], ";;;;", header, *rows[9:]]))
    assert open_table(table).dataset.fingerprint == expected.fingerprint
    assert (len(expected.train), len(expected.val), expected.classes) == (24, 6, ("even", "odd"))


def test_incomplete_and_unusable_rows_are_logged_and_counted(table, capsys):
    table.write_text(
        table.read_text().replace("\n0.png,0.wav", "\n0.png,") + "6.png,6.wav,1,NaN,odd\n6.png,6.wav,1,2,\n"
    )
    soundfile.write("data/1.wav", np.zeros(800), 8000)
    Path("data/2.wav").write_text("not audio")
    Path("data/3.png").unlink()
    assert len(open_table(table).dataset.skipped) == 6
    messages = capsys.readouterr().err
    for message in (
        "Skipped 6 of 32 samples",
        "pairs.csv: line 2 (0.png) has no sound",
        "has no tilt",
        "has no label",
        "1.wav: its sample rate is 8000 Hz, not 4000; resample it (line 3)",
        "2.wav: damaged",
        "3.png: No such file",
    ):
        assert message in messages


def test_paired_table_rejects_decimal_comma(table):
    table.write_text(table.read_text() + '0.png,0.wav,"1,234",2,odd\n')
    with pytest.raises(MobilefitError, match="line 32, column tilt_x: '1,234' is not a number"):
        open_table(table)


def test_rows_sharing_a_file_stay_in_one_split(table):
    table.write_text(
        "photo,sound,tilt_x,tilt_y,label\n"
        + "".join(f"{index}.png,{index // 2}.wav,{index},0,a\n" for index in range(30))
    )
    paired = open_table(table)
    train = paired.dataset.train
    clips = [
        {int(sample.path.stem) // 2 for sample in subset}
        for subset in (train[: -paired.selection_count], train[-paired.selection_count :], paired.dataset.val)
    ]
    assert all(clips) and sum(map(len, clips)) == 15


def test_oversized_file_group_requires_split_column(table):
    rows = [f"{index}.png,{index % 3}.wav,{index},0,a" for index in range(30)]
    table.write_text("\n".join(["photo,sound,tilt_x,tilt_y,label", *rows]))
    with pytest.raises(MobilefitError, match=r"10 of the 30 rows .* linked by shared files"):
        open_table(table)
    split_rows = [f"{row},{'train' if index % 3 else 'test'}" for index, row in enumerate(rows)]
    table.write_text("\n".join(["photo,sound,tilt_x,tilt_y,label,split", *split_rows]))
    paired = open_table(table)
    assert (len(paired.dataset.train), paired.selection_count, len(paired.dataset.val)) == (20, 4, 10)


def test_shuffle_without_images_is_independent_of_row_order(table):
    modalities, (header, *rows) = Modalities(MODALITIES.members[1:]), table.read_text().splitlines()
    orders = []
    for input_rows in rows, rows[::-1]:
        table.write_text("\n".join([header, *input_rows]))
        paired = open_paired_dataset(read_modalities_table(table, modalities), modalities, 0)
        orders.append([input_rows[sample.line - 2] for sample in paired.dataset.train[: -paired.selection_count]])
    assert orders[0] == orders[1]


def test_test_rows_are_evaluation_split_and_val_rows_selection_split(table):
    header, *rows = table.read_text().splitlines()
    splits = ["train"] * 20 + ["Validation"] * 4 + ["test"] * 6
    table.write_text(
        "\n".join([f"{header},split", *map(",".join, zip(rows, splits, strict=True)), f"{rows[-1]},train"])
    )
    paired = open_table(table)
    sample_ids = [[int(sample.path.stem) for sample in subset] for subset in (paired.dataset.train, paired.dataset.val)]
    assert (sorted(sample_ids[0][:20]), sample_ids[0][20:], sample_ids[1]) == (
        [*range(20)],
        [20, 21, 22, 23],
        [*range(24, 30)],
    )
    assert paired.selection_count == 4 and "copies of validation samples: 1" in paired.dataset.split

"""Video for the tiny Qwen models without torchvision, which every stock video processor needs."""

from contextlib import contextmanager
from unittest import mock

import torch
from transformers import BatchFeature
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.video_utils import VideoMetadata


class FramePairs:
    """It sizes each frame as an image, where the stock one shares a budget among them. On small frames they agree."""

    def __init__(self, folder, **_):
        self._images = AutoImageProcessor.from_pretrained(folder)
        self.merge_size, self.temporal_patch_size = self._images.merge_size, 2

    def __call__(self, videos, video_metadata=None, **_):
        (videos,) = videos  # of one chat
        metadata = video_metadata or [
            {"total_num_frames": len(frames), "frames_indices": list(range(len(frames)))} for frames in videos
        ]
        patches, grids = zip(*map(self._patches, videos), strict=True)
        outputs = BatchFeature({"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)})
        outputs["video_metadata"] = [VideoMetadata(**each) for each in metadata]
        return outputs

    def _patches(self, frames):
        each = self._images(frames + frames[-1:] * (len(frames) % 2), return_tensors="pt")
        count, (_, height, width) = len(each["image_grid_thw"]) // 2, each["image_grid_thw"][0].tolist()
        # An image's patch holds it twice, and a video's holds two frames.
        pairs = each["pixel_values"].view(count, 2, height * width, 3, 2, -1)[..., 0, :]
        return pairs.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1), [count, height, width]


@contextmanager
def stand_in_videos():
    """The processors that the library loads meanwhile take videos. As a decorator it covers a whole test."""
    with mock.patch("hyper_parallel.models.building.processor.video_processor", FramePairs):
        yield

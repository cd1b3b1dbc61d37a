"""Networks small enough to train in a test. Their source travels to the sites."""

from torch import nn


def small_faster_rcnn():
    from torchvision.models import detection
    from torchvision.ops import MultiScaleRoIAlign

    backbone = nn.Sequential(
        nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()
    )
    backbone.out_channels = 16
    return detection.FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16,),), ((1.0,),)),
        rpn_post_nms_top_n_train=8,
        rpn_post_nms_top_n_test=4,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 1),
        box_head=detection.faster_rcnn.TwoMLPHead(16 * 9, 32),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(32, 3),
    )


def small_segmenter():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))

"""Object detection annotations in Pascal VOC or COCO format."""

"""From the bytes of images and videos to upright sRGB crops."""

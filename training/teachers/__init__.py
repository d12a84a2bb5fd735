"""The openly licensed models that label the training images. mien uses none of them at run time."""

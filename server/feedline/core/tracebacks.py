"""Formats the traceback of an error in a user's code."""

import traceback


def format_user_traceback(error: BaseException | None) -> str:
    """Returns the traceback of `error` as text to append to a message, or "" if it has none.

    Only text can be sent to the client.
    """
    if error is None or error.__traceback__ is None:
        return ""
    # The first frame is Feedline's loop over the rows.
    frames = error.__traceback__.tb_next
    return "\n\n" + "".join(traceback.format_exception(type(error), error, frames)).rstrip()

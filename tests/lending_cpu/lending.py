"""Makes an engine on a CPU lend its memory as one on a GPU does."""


def lend_on_a_cpu(set_attribute=setattr):
    """A CPU's own products are closures, which cannot be frozen, so the oracle's stand in for the GPU's."""
    from paged_inference_engine import start
    from paged_inference_engine.machine.settled import Settled
    from paged_inference_engine.ops import reference
    from paged_inference_engine.run import rank

    choose = start.choose

    def choose_with_standby(*arguments, standby=False, **options):
        choice = choose(*arguments, **options)
        return choice._replace(config=choice.config.model_copy(update={"has_standby": standby is not False}))

    set_attribute(rank, "ops_for", lambda _: reference)
    set_attribute(Settled, "draft_code", "float")
    set_attribute(start, "choose", choose_with_standby)

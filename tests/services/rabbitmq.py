"""Debian's RabbitMQ, run from a scratch folder on the port that fedspan asks for."""

from contextlib import contextmanager

from tests.services.machine import background, listens, require_isolation

PORT = 443
URL = f"amqp://guest:guest@127.0.0.1:{PORT}/"


@contextmanager
def rabbitmq(folder):
    """Durable queues survive from one use of `folder` to the next."""
    require_isolation()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plugins").write_text("[].")
    (folder / "rabbitmq.conf").write_text(
        f"listeners.tcp.default = 127.0.0.1:{PORT}\ndistribution.listener.interface = 127.0.0.1\n"
    )
    with background(
        # /usr/sbin/rabbitmq-server is a wrapper that insists on the system's user and folders.
        ["/usr/lib/rabbitmq/bin/rabbitmq-server"],
        folder / "output.log",
        lambda: listens(PORT),
        HOME=folder,
        ERL_EPMD_ADDRESS="127.0.0.1",
        ERL_CRASH_DUMP_SECONDS=0,
        RABBITMQ_NODENAME="fedspan@localhost",
        RABBITMQ_CONF_ENV_FILE=folder / "absent.conf",
        RABBITMQ_CONFIG_FILE=folder / "rabbitmq.conf",
        RABBITMQ_ENABLED_PLUGINS_FILE=folder / "plugins",
        RABBITMQ_MNESIA_BASE=folder / "data",
        RABBITMQ_LOG_BASE=folder,
        # Erlang's schedulers spin while idle unless told not to.
        RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="+sbwt none +sbwtdcpu none +sbwtdio none",
    ):
        yield

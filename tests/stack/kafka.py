"""Apache Kafka in KRaft mode."""

import base64
import subprocess
import uuid
from contextlib import closing

import orjson
from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition
from kafka.errors import KafkaError

from tests.stack.certificates import write_key_pair
from tests.stack.install import kafka_command
from tests.stack.processes import Process, free_port, wait_for

USERS = ("watch", "agents", "actuate", "audit", "operator")


def password_of(user):
    return f"secret-of-{user}"


class Kafka:
    """`secure` adds a mutual TLS listener, a SASL listener over TLS, and ACLs; the plain listener stays an admin."""

    def __init__(self, folder, brokers=1, secure=False):
        self.folder, self._java = folder, kafka_command()
        self.ports = [free_port() for _ in range(brokers)]
        self.servers = ",".join(f"127.0.0.1:{port}" for port in self.ports)
        self._controllers = [free_port() for _ in range(brokers)]
        self._cluster_id = base64.urlsafe_b64encode(b"f" + uuid.uuid4().bytes[1:]).decode().rstrip("=")
        self.brokers = [self._start(index, secure) for index in range(brokers)]

    def _secure_settings(self):
        self.certificate, self.key = write_key_pair(self.folder)
        (self.folder / "both.pem").write_bytes(self.key.read_bytes() + self.certificate.read_bytes())
        self.tls_port, self.sasl_port = free_port(), free_port()
        users = " ".join(f'user_{user}="{password_of(user)}"' for user in USERS)
        module = "org.apache.kafka.common.security"
        return {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.folder / "both.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.certificate,
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": f"{module}.plain.PlainLoginModule required {users};",
            "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": f"{module}.scram.ScramLoginModule required;",
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": f"{module}.scram.ScramLoginModule required;",
            "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
                f'{module}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
            ),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:CN=lab",
        }

    def _start(self, index, secure):
        settings = self._secure_settings() if secure else {}
        listeners = f"PLAINTEXT://127.0.0.1:{self.ports[index]}"
        if secure:
            listeners += f",SSL://127.0.0.1:{self.tls_port},SASL_SSL://127.0.0.1:{self.sasl_port}"
        settings |= {
            "process.roles": "broker,controller",
            "node.id": index,
            "controller.quorum.voters": ",".join(f"{n}@127.0.0.1:{port}" for n, port in enumerate(self._controllers)),
            "listeners": f"{listeners},CONTROLLER://127.0.0.1:{self._controllers[index]}",
            "advertised.listeners": listeners,
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL",
            "log.dirs": self.folder / f"data-{index}",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": len(self.ports),
            "offsets.topic.num.partitions": 3,
            "group.initial.rebalance.delay.ms": 0,
            "log.cleaner.dedupe.buffer.size": 2**24,
        }
        properties = self.folder / f"broker-{index}.properties"
        properties.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        scram = [
            f"--add-scram=SCRAM-SHA-{bits}=[name={user},password={password_of(user)}]"
            for user in USERS
            for bits in (256, 512)
        ]
        command = [*self._java, "kafka.tools.StorageTool", "format", "-t", self._cluster_id, "-c", properties]
        subprocess.run([*command, *(scram if secure else ())], check=True, capture_output=True)
        return Process([*self._java, "kafka.Kafka", properties], self.folder / f"broker-{index}.log")

    def admin(self):
        return closing(KafkaAdminClient(bootstrap_servers=self.servers, bootstrap_timeout_ms=2000))

    def wait_until_ready(self):
        def all_up():
            with self.admin() as admin:
                return len(admin.describe_cluster()["brokers"]) == len(self.brokers)

        wait_for(all_up, "Kafka", 180, ignoring=(KafkaError, OSError))

    def records(self, topic):
        """Everything in a topic, as any plain consumer would read it."""
        with closing(KafkaConsumer(bootstrap_servers=self.servers, auto_offset_reset="earliest")) as consumer:
            places = [TopicPartition(topic, partition) for partition in consumer.partitions_for_topic(topic) or ()]
            if not places:
                return []
            consumer.assign(places)
            ends, found = consumer.end_offsets(places), []
            while any(consumer.position(place) < end for place, end in ends.items()):
                found += [record for records in consumer.poll(200).values() for record in records]
            return found

    def events(self, topic):
        """Without repeats, which must have the same content."""
        unique = {}
        for record in self.records(topic):
            event = orjson.loads(record.value)
            assert unique.setdefault(event["id"], event) == event, f"a repeat of {event['id']} differs"
        return list(unique.values())

    def __enter__(self):
        try:
            self.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for broker in self.brokers:
            broker.kill()

"""A RabbitMQ client. Each message goes to one queue of each type.

publish HOST FIRST COUNT   prints each number once the broker has confirmed it
consume HOST QUEUE         prints and removes all that the queue holds

HOST may begin with USER@, whose password is its name. The default is `guest`.
"""

import sys

import pika

QUEUES = ("classic", "quorum")


def publish(channel, first, count):
    channel.confirm_delivery()
    for queue in QUEUES:
        channel.queue_declare(queue, durable=True, arguments={"x-queue-type": queue})
        channel.queue_bind(queue, "amq.fanout")
    persistent = pika.BasicProperties(delivery_mode=2)
    for number in range(int(first), int(first) + int(count)):
        # Some are too large for the queue's index, and go to the message store.
        body = str(number).ljust(10_000 if number % 5 == 0 else 0)
        channel.basic_publish("amq.fanout", "", body, persistent, mandatory=True)
        print(number, flush=True)


def consume(channel, queue):
    while True:
        method, _, body = channel.basic_get(queue)
        if method is None:
            return
        print(int(body))
        channel.basic_ack(method.delivery_tag)


command, host, *arguments = sys.argv[1:]
user, _, host = host.rpartition("@")
credentials = pika.PlainCredentials(user or "guest", user or "guest")
with pika.BlockingConnection(pika.ConnectionParameters(host, credentials=credentials)) as connection:
    {"publish": publish, "consume": consume}[command](connection.channel(), *arguments)

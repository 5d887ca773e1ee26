"""PORT QUEUE-TYPE WINDOW COUNT: publishes persistent messages of 1 KB to RabbitMQ, with at most
WINDOW of them unconfirmed, and prints the seconds until the last was confirmed."""

import sys
import time

import pika

port, kind, window, count = int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
BODY, PERSISTENT = bytes(1024), pika.BasicProperties(delivery_mode=2)


class Publisher:
    def __init__(self, channel):
        self.channel, self.sent, self.unconfirmed, self.start = channel, 0, set(), None
        channel.confirm_delivery(self.confirmed)
        arguments = {"x-queue-type": kind}
        channel.queue_declare(kind, durable=True, arguments=arguments, callback=self.begin)

    def begin(self, _):
        self.start = time.perf_counter()
        self.fill_window()

    def fill_window(self):
        while self.sent < count and len(self.unconfirmed) < window:
            self.sent += 1
            self.unconfirmed.add(self.sent)
            self.channel.basic_publish("", kind, BODY, PERSISTENT)

    def confirmed(self, frame):
        assert isinstance(frame.method, pika.spec.Basic.Ack)
        tag = frame.method.delivery_tag
        self.unconfirmed -= {it for it in self.unconfirmed if it < tag and frame.method.multiple}
        self.unconfirmed.remove(tag)
        self.fill_window()
        if not self.unconfirmed:
            print(time.perf_counter() - self.start)
            connection.close()


connection = pika.SelectConnection(
    pika.ConnectionParameters("127.0.0.1", port),
    on_open_callback=lambda it: it.channel(on_open_callback=Publisher),
    on_close_callback=lambda it, _: it.ioloop.stop(),
)
connection.ioloop.start()

//! Real software, unchanged and with no option but its ports: Debian's RabbitMQ and ejabberd, and
//! releases that use all that their start scripts offer.

mod ejabberd;
mod host;
mod mix;
mod mnesia;
mod rabbitmq;
mod relx;

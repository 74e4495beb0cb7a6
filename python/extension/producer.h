/* The producer, the deliveries of its snapshots, and the relay, which has a producer in it. */
#ifndef PYTHON_EXTENSION_PRODUCER_H
#define PYTHON_EXTENSION_PRODUCER_H

#include "python/extension/module.h"

bool producer_install(PyObject *module);
bool delivery_install(PyObject *module);
bool relay_install(PyObject *module);

PyObject *producer_describe_report(const wsync_report *report);
/* The list of its consumers' rows. */
PyObject *producer_describe_consumers(wsync_producer *asked);

/* What `weightsync status` would be told. */
PyObject *producer_describe_overview(wsync_producer *producer);

/* Takes over the delivery, even if it fails. */
PyObject *delivery_wrap(wsync_delivery *made);

/* Methods of the producer, from invite.c. */
PyObject *producer_survey(PyObject *object, PyObject *arguments);
PyObject *producer_overview(PyObject *object, PyObject *arguments);
PyObject *producer_mark_paused(PyObject *object, PyObject *arguments);
PyObject *producer_invite(PyObject *object, PyObject *arguments);
PyObject *producer_list_offered(PyObject *object, PyObject *arguments);
PyObject *producer_offer_snapshot_again(PyObject *object, PyObject *version);
PyObject *producer_drop(PyObject *object, PyObject *arguments);

#endif

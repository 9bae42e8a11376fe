//go:build rdma && cgo

#define _GNU_SOURCE // For dladdr.
#include "shim.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <time.h>

// The two clocks drift apart by some parts per million, so their anchor is renewed this often.
#define ANCHOR_LIFE_NS 100000000

static uint64_t monotonic_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

// Drivers fail with an errno, its negative, or -1 and errno itself.
static int to_errno(int result)
{
	return result == -1 && errno ? errno : abs(result);
}

// A type 1 window is bound by a call of its own, which chooses the new key.
static int bind_type1(struct ibv_qp *qp, struct ibv_send_wr *wr)
{
	struct ibv_mw_bind bind = { .wr_id = wr->wr_id, .send_flags = wr->send_flags, .bind_info = wr->bind_mw.bind_info };

	if (wr->bind_mw.rkey != ibv_inc_rkey(wr->bind_mw.mw->rkey))
		return EINVAL;
	return ibv_bind_mw(qp, wr->bind_mw.mw, &bind);
}

// Posts a list in which Binds are of type 1, in order: each Bind alone, and the runs between them whole.
static int post_around_binds(struct ibv_qp *qp, struct ibv_send_wr *wr)
{
	int result = 0;

	while (wr && !result) {
		struct ibv_send_wr *last = wr, *rest, *bad;

		if (wr->opcode == IBV_WR_BIND_MW) {
			result = bind_type1(qp, wr);
			wr = wr->next;
			continue;
		}
		while (last->next && last->next->opcode != IBV_WR_BIND_MW)
			last = last->next;
		rest = last->next;
		last->next = NULL;
		result = ibv_post_send(qp, wr, &bad);
		last->next = rest;
		wr = rest;
	}
	return result;
}

int shim_post(struct shim_queue *q, struct ibv_recv_wr *receives, struct ibv_send_wr *sends)
{
	struct ibv_recv_wr *bad_receive;
	struct ibv_send_wr *bad_send;
	int result = 0;

	if (receives)
		result = ibv_post_recv(q->qp, receives, &bad_receive);
	if (sends && !result)
		result = q->type1_windows ? post_around_binds(q->qp, sends) : ibv_post_send(q->qp, sends, &bad_send);
	return to_errno(result);
}

static int arm(struct shim_queue *q)
{
	struct ibv_cq *cq;
	void *context;
	int result;

	// Each ibv_req_notify_cq gives one event. Until that event has come, the queue is still armed.
	if (q->armed) {
		if (ibv_get_cq_event(q->cq->channel, &cq, &context))
			return errno == EAGAIN ? 0 : errno;
		ibv_ack_cq_events(cq, 1);
	}
	result = ibv_req_notify_cq(q->cq, 0);
	q->armed = !result;
	return to_errno(result);
}

int shim_anchor(struct shim_queue *q)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	int result = ibv_query_rt_values_ex(q->cq->context, &values);

	if (result)
		return to_errno(result);
	q->anchor_ticks = (uint64_t)values.raw_clock.tv_sec * 1000000000 + values.raw_clock.tv_nsec;
	q->anchor_ns = monotonic_ns();
	return 0;
}

// Reports whether a completion belongs in the batch, and records it otherwise.
static bool admit(struct shim_queue *q, uint64_t id, enum ibv_wc_status status, uint32_t vendor_error)
{
	if (id == SHIM_SILENT)
		q->silent++;
	if (status == IBV_WC_SUCCESS)
		return id != SHIM_SILENT;
	if (q->status == IBV_WC_SUCCESS || q->status == IBV_WC_WR_FLUSH_ERR) {
		q->status = status;
		q->vendor_error = vendor_error;
		q->failed_id = id;
	}
	return false;
}

// Returns the caller's ID for the oldest receive, which has completed.
static uint64_t take_receive(struct shim_queue *q)
{
	return q->receives[q->receives_completed++ % q->receive_count].id;
}

// Reads the iterator's current completion into out, and returns how many places that took.
static int read_current(struct shim_queue *q, struct ibv_cq_ex *cq, struct shim_completion *out)
{
	if (!admit(q, cq->wr_id, cq->status, cq->status ? ibv_wc_read_vendor_err(cq) : 0))
		return 0;
	*out = (struct shim_completion){ .id = cq->wr_id };
	if (cq->wr_id == SHIM_RECEIVE) {
		out->id = take_receive(q);
		out->length = ibv_wc_read_byte_len(cq);
		if (ibv_wc_read_wc_flags(cq) & q->invalidated_flag)
			out->invalidated = ibv_wc_read_invalidated_rkey(cq);
	}
	if (q->clock == SHIM_DEVICE_CLOCK)
		out->time = ibv_wc_read_completion_ts(cq);
	return 1;
}

static int walk_extended(struct shim_queue *q)
{
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)q->cq;
	struct ibv_poll_cq_attr attr = { 0 };
	int n = 0, result = 0;

	while (!result && n < SHIM_BATCH && !(result = ibv_start_poll(cq, &attr))) {
		do
			n += read_current(q, cq, &q->batch[n]);
		while (q->walk == SHIM_WALK_BATCH && n < SHIM_BATCH && !(result = ibv_next_poll(cq)));
		ibv_end_poll(cq);
	}
	return n || result == ENOENT ? n : -abs(result);
}

static int walk_legacy(struct shim_queue *q)
{
	struct ibv_wc found[SHIM_BATCH];
	int n = 0, count;

	do {
		count = ibv_poll_cq(q->cq, SHIM_BATCH, found);
		if (count < 0)
			return -EIO;
		for (struct ibv_wc *wc = found; wc < found + count; wc++) {
			if (!admit(q, wc->wr_id, wc->status, wc->vendor_err))
				continue;
			bool received = wc->wr_id == SHIM_RECEIVE;
			q->batch[n++] = (struct shim_completion){
				.id = received ? take_receive(q) : wc->wr_id,
				.length = received ? wc->byte_len : 0,
				.invalidated = received && wc->wc_flags & q->invalidated_flag ? wc->invalidated_rkey : 0,
			};
		}
	} while (!n && count == SHIM_BATCH);
	return n;
}

int shim_poll(struct shim_queue *q)
{
	int failure = q->arm_next ? arm(q) : 0;
	int n = q->walk == SHIM_WALK_LEGACY ? walk_legacy(q) : walk_extended(q);

	q->arm_next = failure;
	if (!n)
		return -failure;
	if (n < 0 || q->clock == SHIM_NO_CLOCK)
		return n;

	uint64_t now = monotonic_ns();
	if (q->clock == SHIM_SOFTWARE_CLOCK) {
		for (int i = 0; i < n; i++)
			q->batch[i].time = now;
	} else if (now - q->anchor_ns > ANCHOR_LIFE_NS) {
		shim_anchor(q); // On failure the old anchor still serves.
	}
	return n;
}

static const char *path_of(const void *address)
{
	Dl_info info;

	return dladdr(address, &info) ? info.dli_fname : NULL;
}

const char *shim_driver_path(struct ibv_context *context)
{
	return path_of(context->ops.post_send);
}

// It looks up one of the library's strings, since the address of a function may be that of our stub for it.
const char *shim_library_path(void)
{
	return path_of(ibv_node_type_str(IBV_NODE_CA));
}

// The library's names for these two are macros.

int shim_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr)
{
	return to_errno(ibv_query_port(context, port, attr));
}

struct ibv_mr *shim_reg_mr(struct ibv_pd *pd, uintptr_t address, size_t length, unsigned access)
{
	return ibv_reg_mr(pd, (void *)address, length, access);
}

// Tests of the shim against a stand-in driver, which reports completions as irdma's does.
#include "shim.h"

#include <assert.h>
#include <errno.h>
#include <string.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof(*(array))))

// What has really completed. The Send has a flag for an invalidated key, as on cxgb4.
static const struct ibv_wc completions[] = {
	{ .wr_id = SHIM_RECEIVE, .opcode = IBV_WC_RECV, .byte_len = 76 },
	{ .wr_id = 7, .opcode = IBV_WC_SEND, .byte_len = 999, .wc_flags = IBV_WC_WITH_INV, .invalidated_rkey = 999 },
	{ .wr_id = SHIM_SILENT, .opcode = IBV_WC_RDMA_WRITE },
	{ .wr_id = SHIM_RECEIVE, .opcode = IBV_WC_RECV, .byte_len = 8268, .wc_flags = IBV_WC_WITH_INV, .invalidated_rkey = 0x1234 },
	{ .wr_id = 8, .status = IBV_WC_REM_ACCESS_ERR, .vendor_err = 5 },
	{ .wr_id = SHIM_RECEIVE, .status = IBV_WC_WR_FLUSH_ERR },
};
static int taken;

// ibv_poll_cq reports everything rightly.
static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *out)
{
	int n = 0;

	while (n < most && taken < LENGTH(completions))
		out[n++] = completions[taken++];
	return n;
}

static int next_poll(struct ibv_cq_ex *cq)
{
	if (taken == LENGTH(completions))
		return ENOENT;
	cq->wr_id = completions[taken].wr_id;
	cq->status = completions[taken++].status;
	return 0;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr) { return next_poll(cq); }
static void end_poll(struct ibv_cq_ex *cq) {}
static uint32_t read_byte_len(struct ibv_cq_ex *cq) { return completions[taken - 1].byte_len; }
static uint32_t read_vendor_err(struct ibv_cq_ex *cq) { return completions[taken - 1].vendor_err; }

// The extended queue calls a receive a Send, and says nothing of an invalidated key.
static enum ibv_wc_opcode read_opcode(struct ibv_cq_ex *cq)
{
	enum ibv_wc_opcode opcode = completions[taken - 1].opcode;

	return opcode == IBV_WC_RECV ? IBV_WC_SEND : opcode;
}

static unsigned read_wc_flags(struct ibv_cq_ex *cq) { return 0; }
static __be32 read_imm_data(struct ibv_cq_ex *cq) { return 0; }

static void test_poll(enum shim_walk walk, uint32_t invalidated)
{
	struct ibv_context context = { .ops.poll_cq = poll_cq };
	struct ibv_cq_ex cq = {
		.context = &context, .start_poll = start_poll, .next_poll = next_poll, .end_poll = end_poll,
		.read_opcode = read_opcode, .read_byte_len = read_byte_len, .read_vendor_err = read_vendor_err,
		.read_wc_flags = read_wc_flags, .read_imm_data = read_imm_data,
	};
	// The two receives lie on both sides of the end of the ring.
	struct shim_receive ring[] = { { .id = 101 }, { .id = 0 }, { .id = 100 } };
	struct shim_queue q = {
		.cq = ibv_cq_ex_to_cq(&cq), .walk = walk, .invalidated_flag = IBV_WC_WITH_INV,
		.receives = ring, .receive_count = LENGTH(ring), .receives_completed = 5,
	};
	const struct shim_completion want[] = {
		{ .id = 100, .length = 76 }, { .id = 7 }, { .id = 101, .length = 8268, .invalidated = invalidated },
	};

	taken = 0;
	assert(shim_poll(&q) == LENGTH(want));
	assert(memcmp(q.batch, want, sizeof(want)) == 0);
	assert(q.silent == 1 && q.status == IBV_WC_REM_ACCESS_ERR && q.failed_id == 8 && q.vendor_error == 5);
}

// What was posted: a letter for each request, and a bar after each call.
static char posted[32];

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	for (; wr; wr = wr->next)
		strcat(posted, wr->opcode == IBV_WR_SEND ? "s" : "?");
	strcat(posted, "|");
	return 0;
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	strcat(posted, bind->send_flags & IBV_SEND_SIGNALED && bind->wr_id == 9 ? "B|" : "b|");
	mw->rkey = ibv_inc_rkey(mw->rkey);
	return 0;
}

static void test_type1_binds(void)
{
	struct ibv_context context = { .ops = { .post_send = post_send, .bind_mw = bind_mw } };
	struct ibv_qp qp = { .context = &context };
	struct ibv_mw mw = { .context = &context, .type = IBV_MW_TYPE_1, .rkey = 0x1ff };
	struct shim_queue q = { .qp = &qp, .type1_windows = true };
	struct ibv_send_wr list[] = {
		{ .opcode = IBV_WR_SEND, .next = list + 1 },
		{ .opcode = IBV_WR_BIND_MW, .next = list + 2, .bind_mw = { .mw = &mw, .rkey = 0x100 } },
		{ .opcode = IBV_WR_SEND, .next = list + 3 },
		{ .opcode = IBV_WR_SEND, .next = list + 4 },
		{ .opcode = IBV_WR_BIND_MW, .wr_id = 9, .send_flags = IBV_SEND_SIGNALED, .bind_mw = { .mw = &mw, .rkey = 0x101 } },
	};

	assert(shim_post(&q, NULL, list) == 0);
	assert(strcmp(posted, "s|b|ss|B|") == 0);
	assert(list[0].next == list + 1 && list[3].next == list + 4);

	// The peer would be told a key that the driver did not choose.
	assert(shim_post(&q, NULL, list + 1) == EINVAL);
	assert(strcmp(posted, "s|b|ss|B|") == 0);
}

int main(void)
{
	test_poll(SHIM_WALK_LEGACY, 0x1234);
	test_poll(SHIM_WALK_BATCH, 0);
	test_poll(SHIM_WALK_SINGLE, 0);
	test_type1_binds();
	return 0;
}

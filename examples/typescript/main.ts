// Starts an item with Temporal's own client, approves it, sends it an event and reads its result.
// Every payload is encrypted. In this folder:
//
//   export PAYLOAD_KEY=$(openssl rand -hex 32)
//   papayya dev app.py &   # If it prints another address than 127.0.0.1:7233, export it as TEMPORAL_ADDRESS.
//   npm install && npm start

import { randomUUID } from 'node:crypto';
import { setTimeout } from 'node:timers/promises';
import { Client, Connection, type WorkflowHandle } from '@temporalio/client';
import { Encryption } from './encryption';

/** The part of the answer to the `status` query that this program reads. */
interface Status {
  state: string;
  reason: string | null;
  pending_approvals: { call_id: string; name: string; arguments: unknown }[];
}

async function firstApproval(item: WorkflowHandle) {
  for (;;) {
    const status = await item.query<Status>('status');
    if (status.pending_approvals.length) return status.pending_approvals[0];
    if (['completed', 'failed', 'cancelled'].includes(status.state)) {
      throw new Error(`The item is ${status.state}: ${status.reason}`);
    }
    await setTimeout(250);
  }
}

async function main() {
  const { TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE, PAPAYYA_TASK_QUEUE, PAYLOAD_KEY } = process.env;
  if (!PAYLOAD_KEY) throw new Error('Set PAYLOAD_KEY to the key that the worker has.');
  const connection = await Connection.connect({ address: TEMPORAL_ADDRESS ?? '127.0.0.1:7233' });
  const dataConverter = { payloadCodecs: [new Encryption(Buffer.from(PAYLOAD_KEY, 'hex'))] };
  const client = new Client({ connection, namespace: TEMPORAL_NAMESPACE ?? 'default', dataConverter });

  // The workflow's type is the agent's name, and its one argument is the item's input.
  const item = await client.workflow.start('refund', {
    workflowId: `refund-${randomUUID()}`,
    taskQueue: PAPAYYA_TASK_QUEUE ?? 'papayya',
    args: [{ customer: 'customer@example.com', order: 1042, dollars: 240 }],
  });
  console.log('Started', item.workflowId);

  const call = await firstApproval(item);
  console.log('Approving', call.name, JSON.stringify(call.arguments));
  await item.signal('approve', { call_id: call.call_id, by: 'approver@example.com' });

  // An event that comes before its wait is kept.
  await item.signal('event', { name: 'returned', data: { condition: 'dented' } });
  console.log('Result', JSON.stringify(await item.result()));
  await connection.close();
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});

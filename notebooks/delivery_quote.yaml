kind: Workflow
metadata:
  labels: {asgard-ai.com/workflow-set-type: automation_tool}
spec:
  variables: [{name: rate}]
  entries:
    - handlingProcessor: quote
      inputSchema: '{"type": "object", "properties": {"kilos": {"type": "number"}}, "required": ["kilos"]}'
      tooling: {name: delivery_quote, description: Price a parcel.}
  processors:
    - name: quote
      type: push-message
      configs:
        - name: payload
          expression: |-
            (() => {
              if (prevPayload.kilos > 30) throw new Error("too heavy for a parcel");
              return { price: prevPayload.kilos * vars.rate, note: "A quote only. Nothing is booked." };
            })()
    - name: no-quote
      type: push-message
      configs:
        - {name: payload, expression: "({ price: null, error: prevError })"}
  relationships:
    - {from: {processor: quote, relationName: failure}, to: {processor: no-quote}}
